"""What `xljax` exports is a lasting promise. `python tests/test_public_api.py` prints the list."""

import enum
import inspect
import subprocess
import sys
from pathlib import Path

import xljax


def parameters(function):
    """Return the names and kinds of a function's parameters, and which have defaults."""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "")


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("xljax")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(kind, enum.Enum):
        names |= set(kind.__members__)
    return sorted(name for name in names if not name.startswith("_"))


def surface(value, path):
    if inspect.ismodule(value):
        for name in sorted(value.__all__):
            yield from surface(getattr(value, name), f"{path}.{name}")
    elif inspect.isclass(value):
        own_init = inspect.isfunction(value.__init__) and not issubclass(value, enum.Enum)
        yield path + (parameters(value.__init__) if own_init else "")
        for name in members(value):
            yield from surface(getattr(value, name, None), f"{path}.{name}")
        if value is xljax.Ir:  # only an instance has options, and their class is not exported
            yield f"{path}.options"
            yield from (f"{path}.options.{name}" for name in members(type(value().options)))
    else:
        yield path + (parameters(value) if inspect.isroutine(value) else "")


def test_the_exports_are_those_that_are_listed():
    listed = (Path(__file__).parent / "public_api.txt").read_text(encoding="utf-8").splitlines()
    # In a process of its own, as `import popart` gives some classes further names.
    process = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True)
    assert process.stdout.splitlines() == listed


if __name__ == "__main__":
    print(*surface(xljax, "xljax"), sep="\n")
