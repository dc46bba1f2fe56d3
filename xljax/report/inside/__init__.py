"""The memory that JAX functions need inside their ops, and keep for their gradients."""
