"""From the jaxpr of one replica to the function that one device runs.

`packing` puts several replicas on a device through `jax.vmap`, with `transports` for their
collectives and `matmuls` for their gradients. `all_reduce_buckets` merges small all-reduces between
devices. Both are built on `interpreter`. `ordered_effects` lets each device order its callbacks.
"""
