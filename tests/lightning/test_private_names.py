"""The private names of Lightning that we rely on still exist. A patch to one that is gone would silently do nothing."""

import ast
import os
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import lightning
import pytest
from packaging.version import Version

import rankwise.lightning
from rankwise.lightning.internals.namespace import NAMESPACES
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.wrapped import WRAPPED

BRIDGE = Path(rankwise.lightning.__file__).parent
NOT_LIGHTNINGS = {
    *("_asdict", "_fields", "_replace"),  # of named tuples
    *(
        "_HYBRID_SHARD_ZERO2",
        "_buffers",
        "_is_view",
        "_modules",
        "_non_persistent_buffers_set",
        "_orig_mod",
        "_parameters",
    ),  # torch's
}
# Each use of these is guarded, or harmless where the name is missing.
SINCE_2_6 = {
    *("_broadcast_sigterm_tensor", "_last_val_time", "_val_check_time_interval"),
    *("_copy_average_to_current", "_swap_models"),
    *("callbacks.WeightAveraging", "callbacks.weight_averaging.AveragedModel"),
}
EXCUSED = SINCE_2_6 if Version(lightning.__version__) < Version("2.6") else set()
DEFINITION = re.compile(r"(?:def|class) (_\w+)|(?:\.|^\s*)(_\w+) ?(?::|=(?!=))", re.MULTILINE)
EACH_NAMESPACE = pytest.mark.parametrize("namespace", NAMESPACES, ids=lambda namespace: namespace.name)


def nodes_in(paths):
    return [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def private_names(paths):
    """Each private attribute that is read from another object than self, or named in a string, with its file."""
    found = {}
    nodes = nodes_in(paths)
    fragments = {part for _, node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for file, node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            name = node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in fragments:
            name = node.value
        else:
            continue
        if re.fullmatch(r"_(?!_|rankwise)\w+", name) and name not in NOT_LIGHTNINGS:
            found[re.sub(r"^_[A-Z]\w+?(?=__)", "", name)] = file  # a mangled name is defined without its class
    return found


@cache
def defined_in(namespace):
    folders = {
        Path(module.__file__).parent.parent for module in (namespace.module("core"), namespace.fabric("plugins"))
    }
    sources = [path.read_text() for folder in folders for path in folder.rglob("*.py")]
    return {"".join(match) for source in sources for match in DEFINITION.findall(source)}


def missing_from(namespace, paths):
    return {name: file for name, file in private_names(paths).items() if name not in defined_in(namespace) | EXCUSED}


def missing_methods(namespace, table):
    def has(owner, name):
        try:
            return callable(getattr(resolve_name(f"{namespace.name}.{owner}"), name))
        except (AttributeError, ImportError):
            return False

    wanted = [(owner, name) for owner in table.keys() - EXCUSED for name in table[owner].keys() - EXCUSED]
    return sorted(f"{owner}.{name}" for owner, name in wanted if not has(owner, name))


def missing_module_members(namespace):
    taken = set()
    for _, node in nodes_in(BRIDGE.rglob("*.py")):
        if isinstance(node, ast.Attribute):
            taken.update(re.findall(r"^[\w.]+\.(module|fabric)\('([\w.]+)'\)\.(\w+)$", ast.unparse(node)))
    assert len(taken) > 20
    return [f"{path}.{name}" for how, path, name in taken if not hasattr(getattr(namespace, how)(path), name)]


def missing_names(namespace):
    """The wrapped methods, the members of its modules and the private attributes that this Lightning lacks."""
    attributes = missing_from(namespace, (BRIDGE / "internals").rglob("*.py"))
    return [*missing_methods(namespace, WRAPPED), *missing_module_members(namespace), *attributes.items()]


@EACH_NAMESPACE
def test_lightning_still_has_each_name_that_we_use(namespace):
    assert missing_names(namespace) == []


def test_a_name_that_is_gone_would_be_noticed(tmp_path):
    path = tmp_path / "uses.py"
    path.write_text("trainer._run_stage(); trainer._vanished(); patches.set(loop, '_vanished_too', None)")
    assert missing_from(NAMESPACES[0], [path]) == {"_vanished": "uses.py", "_vanished_too": "uses.py"}
    table = {"Trainer": {"fit": "", "_vanished": ""}, "loops._Vanished": {"run": ""}}
    assert missing_methods(NAMESPACES[0], table) == ["Trainer._vanished", "loops._Vanished.run"]


def test_each_file_in_the_table_does_name_the_method():
    sources = {path.stem: path.read_text() for path in [*BRIDGE.glob("*.py"), *BRIDGE.glob("internals/*/*.py")]}
    sources["registration"] += (BRIDGE / "internals" / "namespace.py").read_text()  # which knows the private name
    listed = [(file, name) for row in WRAPPED.values() for name, files in row.items() for file in files.split()]
    assert [(file, name) for file, name in listed if f'"{name}"' not in sources[file]] == []


def test_wrapping_fails_where_it_departs_from_the_table():
    def wrapper_in(file):
        def wrapper(stock):
            return stock()

        wrapper.__module__ = f"rankwise.lightning.internals.{file}"
        return wrapper

    loop = lightning.Trainer(logger=False, accelerator="cpu").fit_loop
    with Patches() as patches:
        patches.around(loop, "run", wrapper_in("resume"))
        patches.around(loop, "run", wrapper_in("signals"))
        for name, file in [("run", "stopping"), ("run", "loaders"), ("teardown", "resume")]:
            with pytest.raises(RuntimeError, match=rf"{file}\.py wraps _FitLoop\.{name}, but wrapped\.py lists"):
                patches.around(loop, name, wrapper_in(file))
    assert not {"run", "teardown"} & vars(loop).keys()


def test_private_names_stay_in_the_internals():
    outside = private_names(path for path in BRIDGE.rglob("*.py") if "internals" not in path.parts)
    of_the_strategy_interface = {"_lightning_optimizers"}  # Lightning reads it from us
    assert {
        name: file for name, file in outside.items() if name in defined_in(NAMESPACES[0])
    }.keys() <= of_the_strategy_interface


def test_no_adjustment_reaches_back_to_the_bridge_or_the_strategy():
    reaching = {
        (file, ast.unparse(node))
        for file, node in nodes_in((BRIDGE / "internals").rglob("*.py"))
        if (isinstance(node, ast.Attribute) and ast.unparse(node).endswith("trainer.strategy"))
        or (isinstance(node, ast.alias) and node.name in ("Bridge", "Engine", "Strategy"))
    }
    assert {file for file, _ in reaching} == {"adjustments.py"}, reaching  # which hands each part what it needs


@EACH_NAMESPACE
def test_the_lightning_under_test_is_the_one_that_was_asked_for(namespace):
    wanted = os.environ.get("RANKWISE_TESTED_LIGHTNING", lightning.__version__)
    assert import_module(namespace.name).__version__ == wanted
