"""What we ask of JAX and XLA: CPU clients, mapping over devices, and the persistent cache."""
