"""What we import of JAX is public, but in the function that makes CPU clients."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = "xljax", "xljax_launcher", "compat", "examples", "benchmarks"
PRIVATE = re.compile(r"jaxlib\b|jax(\.\w+)*\._[a-z]")


def names(node):
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            return [f"{node.module}.{alias.name}" for alias in node.names]
        case ast.Attribute(value=ast.Name()):
            return [f"{node.value.id}.{node.attr}"]
    return []


def test_one_function_holds_all_imports_that_jax_does_not_make_public():
    found = {
        (path.relative_to(ROOT).as_posix(), getattr(statement, "name", None))
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.py")
        if "jax" in (source := path.read_text(encoding="utf-8"))
        for statement in ast.parse(source).body
        if any(PRIVATE.match(name) for node in ast.walk(statement) for name in names(node))
    }
    assert found == {("xljax/device/backend/cpu_client.py", "make_cpu_client")}
