"""The exceptions that xljax raises, besides Python's own."""

__all__ = [
    "CheckpointError",
    "DeviceError",
    "InternalError",
    "ProgramError",
    "ProgramWarning",
    "RunError",
    "TargetError",
    "UndefinedValue",
]


class ProgramError(Exception):
    """The program cannot be built or compiled as it is written."""


class ProgramWarning(UserWarning):
    """The program is legal, but probably does not do what was meant."""


class RunError(ProgramError):
    """A run failed because of a value that it was given or computed, such as a bad offset."""


class InternalError(ProgramError):
    """A low-level edit would leave a graph inconsistent."""


class DeviceError(Exception):
    """An op met a value that it cannot work with, such as a float8 scale out of range."""


class TargetError(Exception):
    """A program was compiled for one target, and loaded on a device with another."""


class CheckpointError(ValueError):
    """A file is not a whole checkpoint, or does not fit the program's variables."""


class UndefinedValue(Exception):
    """A property has no value yet, such as the IPU of a variable that no op uses."""
