from argparse import Namespace
from dataclasses import make_dataclass

import pytest
from omegaconf import OmegaConf

from rankwise.lightning.internals.preemption.hyperparameters import changes

Settings = make_dataclass("Settings", ["rate", "betas", "decay", "same"])


@pytest.mark.parametrize("make", [dict, Namespace, Settings, lambda **values: OmegaConf.create(values)])
def test_changes_are_found_in_each_kind_of_config(make):
    saved = {"config": make(rate=0.1, betas=(0.9, 0.99), decay=None, same=float("nan")), "net": object()}
    present = {"config": make(rate=0.3, betas=[0.8, 0.99], decay=0.01, same=float("nan")), "net": object(), "new": 1}
    assert changes(saved, present) == [
        "config.rate was 0.1 and is 0.3",
        "config.betas was [0.9, 0.99] and is [0.8, 0.99]",
        "config.decay was None and is 0.01",
    ]


def test_values_that_cannot_be_resolved_do_not_hide_the_others():
    def config(rate):
        return OmegaConf.create({"data": "???", "key": "${oc.env:NOT_SET}", "root": "${paths.root}", "rate": rate})

    assert changes(config(1), config(2)) == ["rate was 1 and is 2"]


def test_a_config_that_holds_itself_does_not_block_the_resume():
    config = {}
    config["self"] = config
    assert changes(config, config) == []
