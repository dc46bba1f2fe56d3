"""The models, each written once for xljax, for JAX and for PyTorch."""
