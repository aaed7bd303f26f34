"""The private names that we use in other libraries exist in the installed releases, and each is listed."""

import ast
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import rankwise
from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.namespace import NAMESPACES
from tests.lightning.test_private_names import missing_names

SOURCE = Path(rankwise.__file__).parent
TABLES = {
    f"{'.'.join(path.relative_to(SOURCE).parent.parts)}.{name}": table
    for path in sorted(SOURCE.rglob("compat.py"))
    for name, table in vars(import_module(".".join(path.relative_to(SOURCE.parent).with_suffix("").parts))).items()
    if isinstance(table, Borrowed)
}


@pytest.mark.parametrize("name", TABLES)
def test_every_borrowed_name_exists(name):
    table = TABLES[name]
    if find_spec(table.package) is None:
        pytest.skip(f"{table.package} is not installed")
    assert table.missing() == []


def test_lightning_has_every_method_that_we_wrap_and_every_name_that_we_use():
    assert missing_names(NAMESPACES[0]) == []


@pytest.mark.parametrize("engine", ["ddp", "deepspeed", "fairscale", "fsdp"])
def test_an_engine_lists_every_private_attribute_that_it_uses_on_another_object(engine):
    tables = [table for name, table in TABLES.items() if name.startswith(f"strategies.{engine}.")]
    listed = set(re.findall(r"\w+", str([table.names for table in tables]).replace("\\n", " ")))
    used = {
        re.sub(r"^_\w+?(?=__)", "", node.attr)  # without the class that Python puts before a __name
        for path in (SOURCE / "strategies" / engine).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_.*(?<!__)", node.attr)
        and ast.unparse(node.value) not in ("self", "super()", "sys")
    }
    assert used
    assert used - listed == set()


def test_a_name_that_has_gone_is_an_error_only_on_a_newer_release(monkeypatch):
    names = {"torch.nn:Linear": "forward _parameters _gone _old|in_features", "torch.no_such_module": "anything"}
    table = Borrowed("torch", TESTED_TORCH, names)
    assert table.missing() == ["torch.nn:Linear._gone", "torch.no_such_module.anything"]
    monkeypatch.setattr(torch, "__version__", f"{TESTED_TORCH[1]}.3+cu130")
    table.require()
    monkeypatch.setattr(torch, "__version__", "3.0.0a0+git1234")
    with pytest.raises(ConfigurationError, match=rf"no longer has torch.nn:Linear._gone.*2\.9 to {TESTED_TORCH[1]}"):
        table.require()
