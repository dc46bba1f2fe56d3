"""From the jaxpr of one replica to that of one device.

`packing` puts several replicas on a device through `jax.vmap`, with rules for their collectives
and products. `all_reduce_buckets` merges small all-reduces between devices. Both are built on
`interpreter`.
"""
