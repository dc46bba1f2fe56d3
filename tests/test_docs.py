import re
from pathlib import Path

import pytest

from xljax.errors import RunError

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MISTAKES = ROOT / "docs" / "mistakes.md"


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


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
    shown = re.findall(r"^```text\n(.*?)^```", MISTAKES.read_text(encoding="utf-8"), re.M | re.S)
    assert len(programs) == 5
    exec(common, namespace := {"__name__": "page"})
    for program, message in zip(programs, shown, strict=True):
        with pytest.raises(RunError) as caught:
            exec(compile(program, program.split()[1], "exec"), namespace)
        assert str(caught.value).split() == message.split()


def test_the_readme_prints_what_it_says(capsys):
    program, plans = python_blocks(PAGES[0])
    exec(program, namespace := {"__name__": "readme"})
    assert capsys.readouterr().out == program.rpartition("# ")[2]
    exec(plans, namespace)
    *table, _ = capsys.readouterr().out.splitlines()
    assert "\n".join(["```text", *table, "```"]) in PAGES[0].read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
