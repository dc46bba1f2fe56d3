"""What a program is: tensors, ops and graphs, with their order, aliasing and placement."""
