"""Random numbers, as pure functions of a seed."""

__all__: list[str] = []
