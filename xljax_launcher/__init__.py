"""The `xljax` and `poprun` commands, in a package of their own so that they do not import JAX."""
