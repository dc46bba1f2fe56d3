"""Importing the stand-ins from a package that is laid out as popxl-addons is."""

import subprocess
import sys

# Without cppimport, a hook that goes where its hook would, and fails where that one would compile.
HOOK = """
import importlib.util, os, sys

class Compiler:
    def find_spec(name, path, target=None):
        source = name.rpartition(".")[2] + ".cpp"
        assert not any(os.path.exists(f"{folder}/{source}") for folder in path or ())

if importlib.util.find_spec("cppimport"):
    import cppimport.import_hook
else:
    sys.meta_path.insert(0, Compiler)
"""

FILES = {
    "hook.py": HOOK,
    "popxl_addons/__init__.py": "import popxl\nfrom . import ops",
    "popxl_addons/ops/__init__.py": "from . import rotary_pos_embed, linear_layout, fp8_mse_scale",
    "popxl_addons/ops/rotary_pos_embed/__init__.py": "from .wrapper import Op",
    "popxl_addons/ops/rotary_pos_embed/wrapper.py": (
        "import hook\n"
        "from . import rotary_pos_embed_binding\n"
        "Op = rotary_pos_embed_binding.RotaryPosEmbedOp"
    ),
    "popxl_addons/ops/rotary_pos_embed/rotary_pos_embed_binding.cpp": "// cppimport\n#error",
    "popxl_addons/ops/linear_layout/__init__.py": (
        "import hook\nfrom .linear_layout_impl import LinearLayoutOp, LinearLayoutParams"
    ),
    "popxl_addons/ops/linear_layout/linear_layout_impl.cpp": "// cppimport\n#error",
    "popxl_addons/ops/fp8_mse_scale/__init__.py": "import hook",
    "popxl_addons/ops/fp8_mse_scale/fp8_mse_scale_impl.cpp": "// cppimport\n#error",
    "modelling/rotary_pos_embed/__init__.py": "import hook\nfrom . import rotary_pos_embed_binding",
    "modelling/rotary_pos_embed/rotary_pos_embed_binding.cpp": "// cppimport\n#error",
}

POPDIST_FIRST = """
import sys, popdist
assert "cppimport" not in sys.modules
import modelling.rotary_pos_embed
import popxl
assert not {"popxl_addons", "popxl._addons.bindings", "scipy"} & set(sys.modules)
"""

USES = """
import popxl_addons
import popxl_addons.ops.fp8_mse_scale.fp8_mse_scale_impl
from modelling.rotary_pos_embed import rotary_pos_embed_binding as llamas
from popxl._addons import bindings

ops = popxl_addons.ops
assert ops.rotary_pos_embed.Op is bindings.RotaryPosEmbedOp
assert ops.linear_layout.LinearLayoutOp is bindings.LinearLayoutOp
assert ops.fp8_mse_scale.fp8_mse_scale_impl.Fp8FindBestScaleOp is bindings.Fp8FindBestScaleOp
assert llamas.RotaryPosEmbedOp is bindings.RotaryPosEmbedHalvesOp
assert not hasattr(llamas, "LinearLayoutOp")
"""


def test_each_form_of_import_gets_the_stand_in_whichever_package_comes_first(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for script in (POPDIST_FIRST + USES, "import hook" + USES):
        (tmp_path / "main.py").write_text(script)
        subprocess.run([sys.executable, tmp_path / "main.py"], check=True, timeout=120)
