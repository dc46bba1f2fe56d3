from popart._internal import ir

__all__ = ["ir"]
