"""The base class for objects that build a graph."""

from typing import Any


class Module:
    """An object whose `build` method adds ops. It can keep the graph's inputs as attributes."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add ops to the current graph, and return None, a tensor or several."""
        raise NotImplementedError(f"{type(self).__name__} must define a `build` method.")
