"""Programs as pure dataflow of JAX's primitives, which is how xljax sees inside its ops.

A graph has views and in-place writes, and its ops hide what they compute. A `Block` has neither: it
is a list of nodes in SSA form, most of which apply one primitive. The partitioner, the Trainer and
the reports work on blocks.

- `nodes` defines blocks, nodes and values.
- `building` reads jaxprs into blocks, with the help of `lines`, `expansions` and `collectives`.
- `reading` reads graphs into blocks, by tracing each op to a jaxpr.
- `scheduling`, `placing` and `streaming` edit blocks: their order, IPUs and remote transfers.
- `writing` turns blocks back into graphs, whose ops are mostly the `Part`s of `parts`.
- `custom_ops` and `opening` make JAX functions into ops, and replace those with ordinary ops.
"""
