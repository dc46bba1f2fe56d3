"""The base class for objects that build a graph."""

from typing import Any


class Module:
    """An object whose `build` method adds ops. Subclass it, and pass one to `Ir.create_graph`.

    It can keep extra inputs of the graph, such as weights, as attributes, by which a call can then
    supply them. Calling the object itself runs `build` in the current graph.

    Examples:
        >>> class Scale(xljax.Module):
        ...     def build(self, x):
        ...         self.gain = xljax.graph_input((), x.dtype, "gain")
        ...         return x * self.gain
        >>> ir, scale = xljax.Ir(), Scale()
        >>> with ir.main_graph:
        ...     x, gain = xljax.variable([1.0, 2.0]), xljax.variable(3.0)
        ...     (y,) = ops.call(ir.create_graph(scale, x), x, inputs_dict={scale.gain: gain})
        >>> y.shape
        (2,)
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add ops to the current graph, and return None, a tensor or several. Override this.

        `args` and `kwargs` are those of `Ir.create_graph`, with graph inputs in place of tensors.
        """
        raise NotImplementedError(f"{type(self).__name__} must define a `build` method.")
