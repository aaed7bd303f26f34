"""The docs stay true: their code runs, and their tables match the code. `make docs` checks their links."""

import dataclasses
import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import griffe
import pytest

import rankwise
from rankwise import cli
from rankwise.launchers import fd_transfer
from rankwise.launchers.spawn import Fork, Spawn
from rankwise.options import Options
from tests.processes import ROOT, run, write_script


def blocks_of(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(code for language, code in blocks_of(page) if language == "python")
}
# A real script pays for its imports on every rank, so only the first that a new user copies is run as one.
SCRIPTS = {"README-0"}
PUBLIC = ["", ".checkpoints", ".clusters", ".connector", ".lightning", ".ray", ".spark", ".strategies", ".testing"]


class SpawnByForking(Fork):
    """Asks of a snippet what a real spawn would."""

    def launch(self, plan, work):
        assert 'if __name__ == "__main__":' in Path(sys.argv[0]).read_text()
        with fd_transfer.scratch_file() as file:
            fd_transfer.pack(work, file.fileno())
        return super().launch(plan, work)


def in_preloaded_process(function, *args):
    """The bare launcher gives a child of the spawn server that has joined no job."""
    return Spawn().launch(rankwise.connect(accelerator="cpu", devices=1).plan, partial(function, *args))


def run_with_forked_ranks(path, rendezvous):
    rankwise.register_launcher("subprocess", Fork, override=True)
    rankwise.register_launcher("spawn", SpawnByForking, override=True)
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")
    return "ran"


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs(name):
    path = write_script(SNIPPETS[name])
    if name in SCRIPTS or ".launch()" in SNIPPETS[name]:  # without a function, Fabric's caller must be a rank
        run(sys.executable, path, timeout=240)
    else:
        assert in_preloaded_process(run_with_forked_ranks, str(path)) == "ran"


def verify(rendezvous):
    with redirect_stdout(io.StringIO()) as output:
        return cli.main(["verify", "train.py"]), output.getvalue()


def test_the_tutorials_script_fails_verify_until_its_fix_is_applied():
    blocks = dict(blocks_of(ROOT / "docs/tutorial.md"))
    script = blocks["python"]
    write_script(script)
    status, report = in_preloaded_process(verify)
    assert status == 1
    assert re.sub(r"[\d.]+", "N", blocks["text"]).split() == re.sub(r"[\d.]+", "N", report).split()

    for change in blocks["diff"].split("\n\n"):
        old, new = ("\n".join(line[1:] for line in change.splitlines() if line[0] == sign) for sign in "-+")
        assert old in script
        script = script.replace(old, new)
    write_script(script)
    status, report = in_preloaded_process(verify)
    assert (status, "The ranks agree with one process" in report) == (0, True)


def test_the_support_table_is_the_registrys():
    table = runpy.run_path(str(ROOT / "scripts/support_table.py"))["table"]()

    assert table in (ROOT / "docs/strategies.md").read_text(), "run `make docs TABLES=1`"


def test_troubleshooting_quotes_messages_that_exist():
    quotes = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    source = "".join(path.read_text() for path in (ROOT / "rankwise").rglob("*.py"))
    source = re.sub(r'"\n *f?"', "", source)  # a long message goes on in the next line

    assert quotes
    assert [quote for quote in quotes if quote not in source] == []


def test_the_api_page_has_every_option():
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)

    assert {option.name for option in dataclasses.fields(Options)} <= set(rows)


def test_the_reference_shows_every_export_with_a_docstring():
    load = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False).load
    source = load("rankwise").modules_collection
    names = re.findall(r"^::: (.*)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    exports = [f"rankwise{package}.{name}" for package in PUBLIC for name in source[f"rankwise{package}"].exports]

    shown = {source[name].canonical_path for name in names}
    assert [name for name in exports if source[name].canonical_path not in shown] == []
    assert [name for name in names if not source[name].docstring] == []
