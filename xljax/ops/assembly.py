"""Splitting, stacking, padding and broadcasting."""

__all__: list[str] = []
