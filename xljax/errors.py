"""The exceptions that xljax raises, besides Python's own."""

__all__ = ["InternalError", "ProgramError", "RunError", "UndefinedValue"]


class ProgramError(Exception):
    """The program cannot be built or compiled as it is written."""


class RunError(ProgramError):
    """A run was given, or computed, something that the program cannot use."""


class InternalError(ProgramError):
    """A low-level edit would leave a graph inconsistent."""


class UndefinedValue(Exception):
    """The program does not determine what was asked for, such as an unused variable's IPU."""
