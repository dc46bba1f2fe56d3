"""Writing at indices that are known only at run time."""

__all__: list[str] = []
