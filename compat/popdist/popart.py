"""PopART's session options, for the replicas of this instance."""

from popart._internal.ir.options import SessionOptions
from xljax.ir.options import share_replicas

__all__ = ["configureSessionOptions"]


def configureSessionOptions(opts: SessionOptions) -> None:
    """Set the session options `opts` to the launcher's replicas, as `Ir("popdist")` does."""
    share_replicas(opts.target)
