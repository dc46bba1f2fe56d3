"""XLA's limits on waiting for a collective, which a slow replica or a busy peer would exceed."""

from __future__ import annotations

import os

_WEEK = 7 * 24 * 3600


def lift(flag: str) -> None:
    """Set a flag to a week, unless the user has set it. XLA reads it when JAX first computes."""
    if flag not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {flag}={_WEEK}".strip()
