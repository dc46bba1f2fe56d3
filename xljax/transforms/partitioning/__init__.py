"""The partitioner, which turns a program for one replica into the program that many share.

It works on the blocks of `xljax.dataflow`, and handles one axis of the mesh at a time. The result
for one axis is the input for the next, in which its collectives are nodes like any other.

Along an axis, each value has one of three kinds of layout (`layouts`). It is replicated (`SAME`),
or split along one dimension so that each replica holds a shard, or a partial sum (`PARTIAL`). A
collective converts one layout to another. The aim is to divide the work while moving few bytes.

1. `rules` labels the dimensions of each primitive as `einsum` does. `x @ w` is `ik,kj->ij`.
2. `ways` derives a node's ways from its labels. A way gives a layout to each operand and result.
   Splitting `i` takes rows of `x` and gives rows of the result. Splitting `k` takes shards of both
   operands and gives a partial sum. Any node can also be computed whole on every replica.
3. `planning` chooses a way for each node of a block, in a forward and a backward pass.
4. `rewriting` carries out the plan. It gives each node its local shapes, with the help of `local`,
   and adds a collective wherever a value is needed in a layout other than its own.

`program.partition_blocks` is the entry point. It runs these steps for each axis, and chooses the
layouts of the variables, streams and buffers that the user has given no spec.
"""
