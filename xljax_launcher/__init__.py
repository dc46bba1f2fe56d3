"""The `xljax` command. It is a package of its own so that it starts without importing JAX."""
