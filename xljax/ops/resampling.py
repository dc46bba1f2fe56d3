"""Resizing images and regions of them."""

__all__: list[str] = []
