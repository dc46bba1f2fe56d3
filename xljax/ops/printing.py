"""Printing tensors while a program runs."""

__all__: list[str] = []
