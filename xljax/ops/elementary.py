"""Elementary functions of one tensor."""

__all__: list[str] = []
