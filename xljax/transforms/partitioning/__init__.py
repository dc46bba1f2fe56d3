"""Dividing a program among the replicas, along one axis of a mesh at a time.

`rules` says how each primitive can work on blocks, `planning` chooses one way for each node, and
`rewriting` gives the nodes their local shapes and puts collectives between them.
"""
