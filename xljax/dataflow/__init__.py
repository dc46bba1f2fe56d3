"""Programs as pure dataflow of JAX's primitives, which is how xljax sees inside its ops.

Graphs and jaxprs are read into blocks of nodes, in which nothing is overwritten and every value
has one type. Blocks are written back as graphs of ordinary ops.
"""
