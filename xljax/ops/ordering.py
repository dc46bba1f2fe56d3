"""Ops that sort, rank and count."""

__all__: list[str] = []
