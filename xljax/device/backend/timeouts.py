"""XLA's limits on waiting for a collective, which a slow replica or a busy peer would exceed."""

from __future__ import annotations

import os
import re
from pathlib import Path

_WEEK = 7 * 24 * 3600
# XLA stops reading at the first word that is not a flag. A flag's value may be quoted.
_FLAGS = re.compile(r"""(\s*-([-\w]*=("(\\.|[^"\\])*"|'[^']*'))?\S*)*""", re.DOTALL)


def lift(flag: str) -> None:
    """Set a flag to a week, unless the user has set it. XLA reads it when JAX first computes."""
    text = os.environ.get("XLA_FLAGS", "")
    if text.strip() and not text.lstrip().startswith("-"):  # XLA takes this for a file of flags
        try:
            text = os.fsdecode(Path(text).read_bytes())
        except OSError:
            return  # XLA reports it, under the name that the user gave
    flags = match[0] if (match := _FLAGS.match(text)) else ""
    if flag not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {flag}={_WEEK}".strip()
