"""The docs stay true: their code runs, their links lead somewhere, and their tables match the code."""

import dataclasses
import re
import runpy
import sys

import pytest

import rankwise
from rankwise.options import Options
from tests.processes import ROOT, run, write_script

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


def execute(strategy, path):
    runpy.run_path(path, run_name="snippet")
    return "ran"


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs(name):
    path = write_script(SNIPPETS[name])
    if re.search(r"__main__|\.launch\(|\.fit\(", SNIPPETS[name]):
        run(sys.executable, path, timeout=240)
    else:  # it starts no ranks, so a preloaded process of its own will do
        assert rankwise.connect(accelerator="cpu", launcher="spawn").launch(execute, str(path)) == "ran"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_support_table_is_the_registrys():
    table = runpy.run_path(str(ROOT / "scripts/support_table.py"))["table"]()

    assert table in (ROOT / "docs/strategies.md").read_text(), "run `make docs`"


def test_the_reference_names_every_export_and_option():
    reference = (ROOT / "docs/api.md").read_text()
    names = [*rankwise.__all__, *(option.name for option in dataclasses.fields(Options))]

    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []
