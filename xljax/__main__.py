"""`python -m xljax`, which is the `xljax` command."""

from xljax_launcher.command import main

if __name__ == "__main__":
    raise SystemExit(main())
