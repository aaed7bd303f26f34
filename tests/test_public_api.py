"""A program written against a release keeps working.

released_api.txt lists what has been released, where ``name=`` has a default. Lines may be added, and never changed.
"""

import inspect
from itertools import takewhile
from pathlib import Path
from pkgutil import resolve_name

import pytest

from rankwise import registry

LINES = Path(__file__).with_name("released_api.txt").read_text().splitlines()
REGISTRIES = (registry.STRATEGIES, registry.ACCELERATORS, registry.PRECISIONS, registry.CLUSTERS)


@pytest.mark.parametrize("line", [line for line in LINES if line.startswith("rankwise")], ids=lambda x: x.split("(")[0])
def test_a_released_name_exists_and_takes_the_same_arguments(line):
    name, is_called, arguments = line.removesuffix(")").partition("(")
    found = resolve_name(name)
    if not is_called:
        return
    released = [each for each in arguments.split(", ") if each]
    parameters = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
    by_position = list(takewhile(lambda each: not each.startswith("*"), released))

    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    assert positional[: len(by_position)] == [each.strip("=") for each in by_position]
    assert {each.strip("*=") for each in released} - {""} <= {each.name for each in parameters}
    is_variadic = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}.__contains__
    required = {each.name for each in parameters if each.default is each.empty and not is_variadic(each.kind)}
    assert required <= set(released)


@pytest.mark.parametrize("names", REGISTRIES, ids=lambda each: each.kind)
def test_every_released_flag_value_is_still_registered(names):
    (line,) = (line for line in LINES if line.startswith(f"{names.kind}="))

    assert set(line.split()[1:]) <= set(names.names())
