import re
from pathlib import Path

import pytest

from xljax.errors import RunError

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MISTAKES = ROOT / "docs" / "mistakes.md"


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def text_blocks(page):
    return re.findall(r"^```text\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def assert_fails_with(message, program, namespace):
    """The program's first line is a comment with the name of its file."""
    with pytest.raises(RunError) as caught:
        exec(compile(program, program.split()[1], "exec"), namespace)
    given, shown = (
        re.split(r"(\d+\.\d+)", " ".join(str(m).split())) for m in (caught.value, message)
    )
    assert given[::2] == shown[::2]
    # The last digits depend on XLA's version.
    assert [*map(float, given[1::2])] == pytest.approx([*map(float, shown[1::2])], rel=1e-4)


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if python_blocks(p) and p != MISTAKES], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


def test_each_mistake_gets_the_message_that_the_manual_shows():
    common, *programs = python_blocks(MISTAKES)
    assert len(programs) == 5
    exec(common, namespace := {"__name__": "page"})
    for program, message in zip(programs, text_blocks(MISTAKES), strict=True):
        assert_fails_with(message, program, namespace)


def test_the_readme_prints_what_it_says(capsys):
    program, plans, mistake = python_blocks(PAGES[0])
    table, message = text_blocks(PAGES[0])
    exec(program, namespace := {"__name__": "readme"})
    assert capsys.readouterr().out == program.rpartition("# ")[2]
    exec(plans, namespace)
    assert capsys.readouterr().out.splitlines()[:-1] == table.splitlines()
    assert_fails_with(message, mistake, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
