"""Scaled conversions to and from float8."""

__all__: list[str] = []
