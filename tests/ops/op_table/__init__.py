"""The table of (op, reference, inputs). Each module adds the `ROWS` of one family."""

import importlib
import pkgutil

ROWS = [
    row
    for module in pkgutil.iter_modules(__path__)
    if module.name != "rows"
    for row in importlib.import_module(f"{__name__}.{module.name}").ROWS
]
