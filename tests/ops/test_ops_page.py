"""The manual's table of ops, against what is exported."""

import inspect
import re
from pathlib import Path

from xljax import ops

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def test_the_table_of_families_lists_each_function_once():
    section = PAGE.read_text(encoding="utf-8").partition("## The families")[2].partition("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    exported = [
        name
        for module in (ops, ops.var_updates, ops.collectives)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    ]
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(exported)
