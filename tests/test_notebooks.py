"""Each notebook, executed in a real kernel of this interpreter."""

import functools
import os
import re
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

from helpers import need_dot
from libraries import need_libraries_of

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.xdist_group("notebooks")  # so that each runs once


def read(name):
    return nbformat.read(ROOT / "notebooks" / name, as_version=4)


@functools.cache
def outputs_of(name):
    notebook = read(name)
    need_libraries_of("\n".join(c.source for c in notebook.cells if c.cell_type == "code"))
    with tempfile.TemporaryDirectory() as folder:
        # With no folder of kernels to search, the only kernel is this interpreter's.
        specs = KernelSpecManager(kernel_dirs=[])
        manager = AsyncKernelManager(kernel_spec_manager=specs, transport="ipc", ip=f"{folder}/k")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "compat")]),
            "IPYTHONDIR": folder,
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        }
        client = NotebookClient(notebook, km=manager, timeout=600)
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(name, kind):
    return [output.data[kind] for output in outputs_of(name) if kind in output.get("data", ())]


def printed(name, stream="stdout"):
    return "".join(output.text for output in outputs_of(name) if output.get("name") == stream)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_stored_without_outputs(name):
    assert not any(c.get("outputs") or c.get("execution_count") for c in read(name).cells)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_without_noise(name):
    assert outputs_of(name)
    assert printed(name, "stderr") == ""


def test_the_tour_shows_the_model_and_the_program():
    need_dot()
    model, program = (
        set(ElementTree.fromstring(svg).itertext()) for svg in shown("tour.ipynb", "image/svg+xml")
    )
    assert {"tanh", "ipu_copy from IPU 0", "output"} <= model
    assert {"tanh_grad", "host_load x", "replicated_all_reduce", "w1"} <= program


def test_the_tour_shows_the_report_and_each_plot_once():
    (report,) = shown("tour.ipynb", "text/html")
    assert (report.count("<table"), report.count("<img")) == (2, 1)
    assert len(shown("tour.ipynb", "image/png")) == 1


def test_the_loss_falls_in_the_tour():
    first, last = map(float, re.findall(r"\d+\.\d+", printed("tour.ipynb")))
    assert last < first / 10


def test_the_curves_of_all_plans_fall_and_lie_on_one_another():
    first, last, difference = map(float, re.findall(r"\d+\.\d+", printed("plans.ipynb"))[:3])
    assert last < first / 2
    assert difference < 1e-3
    (table,) = shown("plans.ipynb", "text/html")
    assert (table.count("<tr>"), table.count("<img")) == (5, 1)
