"""Handles on emulated IPU systems."""

from __future__ import annotations


class Device:
    """Some emulated IPUs. What is loaded on them lasts until they are detached."""

    def __init__(self, num_ipus: int) -> None:
        self.num_ipus = num_ipus
        self.attachment: object | None = None
        """A token that is new each time the device is attached, and None while it is not."""

    @property
    def is_attached(self) -> bool:
        """Whether programs can run."""
        return self.attachment is not None

    def attach(self) -> bool:
        """Attach, unless attached already. Emulated IPUs are never busy, so this returns True."""
        self.attachment = self.attachment or object()
        return True

    def detach(self) -> None:
        """Detach, which ends the state of all that is loaded."""
        self.attachment = None
