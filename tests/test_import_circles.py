"""No file imports itself by way of others. Imports for annotations, and those inside functions, count too."""

from graphlib import CycleError, TopologicalSorter

import grimp


def circle_in(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_import_circle_exists_among_files():
    assert circle_in(grimp.build_graph("rankwise", cache_dir=None)) is None


def test_a_circle_through_an_annotation_would_be_noticed(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    (package / "__init__.py").touch()
    (package / "whole.py").write_text("from circular import part\n")
    (package / "part.py").write_text("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import circular.whole\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "circular.part imports circular.whole" in circle_in(grimp.build_graph("circular", cache_dir=None))
