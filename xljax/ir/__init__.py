"""What a program is: tensors, ops and graphs, and the analyses that only read them."""
