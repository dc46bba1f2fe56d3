"""The table of (op, reference, inputs). Each module adds the `ROWS` of one family."""

import importlib
import pkgutil

FAMILIES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").ROWS
    for module in pkgutil.iter_modules(__path__)
    if module.name != "rows"
}
ROWS = [row for rows in FAMILIES.values() for row in rows]
