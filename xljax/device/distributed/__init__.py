"""The instances that `xljax run` starts, as processes of `jax.distributed`."""
