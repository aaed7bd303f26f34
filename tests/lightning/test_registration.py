"""``register()``, and what the libraries that need it do with a Trainer."""

import logging
import sys
import threading

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

import rankwise
from rankwise import ConfigurationError
from rankwise.lightning import register, unregister
from rankwise.lightning.bridge import Bridge
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.registration import registered, was_used
from tests.flags import QUIET
from tests.lightning.projects import Model, assert_same_weights, loader, on_two_ranks, trained_by_stock
from tests.processes import run_script


@pytest.fixture(autouse=True)
def unregistered():
    yield
    unregister()


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "rankwise"]


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_register_is_reversible(package):
    def is_ours():
        return isinstance(package.Trainer(**QUIET).strategy, Bridge)

    assert not is_ours()
    register()
    register(timeout=3)
    rankwise.Trainer(**QUIET)
    kept = package.Trainer(strategy="fsdp", accelerator="cpu", devices=2, **QUIET)
    unregister()
    unregister()
    assert not is_ours()
    assert (kept.strategy.plan.strategy, kept.strategy.plan.options.timeout) == ("fsdp", 3)


def test_a_registration_knows_whether_a_trainer_has_used_it():
    rankwise.Trainer(**QUIET)
    register()
    assert not was_used()
    pl.Trainer(**QUIET)
    assert was_used()


def test_a_bad_option_is_refused_and_leaves_the_registration_as_it_was():
    register(timeout=3)
    with pytest.raises(ConfigurationError, match="Did you mean 'timeout'"):
        register(timeuot=4)
    assert pl.Trainer(**QUIET).strategy.plan.options.timeout == 3


def test_registered_flags_replace_the_scripts_with_one_notice(caplog):
    caplog.set_level(logging.INFO, "rankwise")
    register(strategy="fsdp", devices="2", accelerator="cpu", precision="bf16-mixed")
    for trainer_class in (pl.Trainer, rankwise.Trainer):
        plan = trainer_class(
            strategy=DDPStrategy(), devices=3, accelerator="cpu", plugins=DoublePrecision()
        ).strategy.plan
        assert (plan.strategy, plan.world_size, plan.precision) == ("fsdp", 2, "bf16-mixed")
    [notice] = notices(caplog)
    assert "the script's strategy=DDPStrategy(...), devices=3, precision=DoublePrecision(...)" in notice


def test_a_registered_option_wins_over_the_one_in_a_strategy_object():
    register(launcher="spawn")
    assert (
        pl.Trainer(strategy=DDPStrategy(start_method="fork"), accelerator="cpu", devices=2).strategy.plan.launcher
        == "spawn"
    )


def test_building_our_trainer_leaves_another_threads_alone():
    built = []
    with registered(Namespace("lightning.pytorch"), {}):
        thread = threading.Thread(target=lambda: built.append(pl.Trainer(**QUIET)))
        thread.start()
        thread.join()
    assert type(built[0].strategy) is SingleDeviceStrategy


def test_libraries_find_what_they_read_from_a_ddp_strategy():
    def facts():
        strategy = DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)
        trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, **QUIET)
        strategy, cluster = trainer.strategy, trainer._accelerator_connector.cluster_environment
        return [
            isinstance(strategy, DDPStrategy),
            isinstance(cluster, ClusterEnvironment),
            (cluster.global_rank(), cluster.world_size(), cluster.creates_processes_externally),
            strategy._ddp_kwargs,
            strategy.determine_ddp_device_ids(),
            (strategy.parallel_devices, strategy.root_device, strategy.num_processes, strategy.num_nodes),
            (trainer.device_ids, trainer.num_devices, trainer.world_size, trainer.distributed_sampler_kwargs),
            (type(trainer.accelerator), trainer.precision, trainer.scaler, type(strategy.checkpoint_io)),
            trainer._accelerator_connector.is_distributed,
        ]

    expected = facts()
    register()
    assert facts() == expected


class TalksToTorch(Model):
    def setup(self, stage):
        self.seen = {
            "parameters": sum(parameter.numel() for parameter in self.trainer.model.parameters()),
            "broadcast": self.trainer.strategy.broadcast(f"from {self.global_rank}"),
            "splits": self.trainer._accelerator_connector.use_distributed_sampler,
        }

    def on_train_epoch_end(self):
        ranks = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(ranks)
        self.seen["sum"] = int(ranks)


def library_fits_twice(strategy):
    register(strategy=strategy)
    model = TalksToTorch()
    for _ in range(2):
        pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, **QUIET).fit(model, loader(2))
    return model.seen, model.state_dict()


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_3", "fsdp"])
def test_a_library_uses_torch_distributed_and_a_second_trainer_in_the_living_group(strategy):
    expected = trained_by_stock(trained_by_stock(max_epochs=1), max_epochs=1)
    for seen, weights in on_two_ranks(library_fits_twice, strategy):
        assert seen == {"parameters": 66, "broadcast": "from 0", "splits": True, "sum": 3}
        assert_same_weights(weights, expected)


def test_an_unedited_library_of_the_old_namespace_that_destroys_the_group_itself():
    run_script(
        """
        import sys
        import rankwise.lightning

        rankwise.lightning.register(timeout=60)
        assert "torch" not in sys.modules

        import inspect
        import torch
        import torch.distributed as dist
        import pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel

        assert "class Trainer" in inspect.getsource(pl.trainer.trainer)

        class LibraryTrainer(pl.Trainer):
            def __init__(self, **flags):
                super().__init__(accelerator="cpu", logger=False, enable_checkpointing=False, max_steps=2, **flags)

        model = BoringModel()
        rows = torch.arange(5.0).unsqueeze(1).expand(5, 32)
        for _ in range(2):
            trainer = LibraryTrainer(devices=2, strategy=pl.strategies.DDPStrategy(find_unused_parameters=True))
            trainer.fit(model)
            predictions = trainer.predict(model, torch.utils.data.DataLoader(rows, batch_size=2))
            torch.testing.assert_close(torch.cat(predictions), model(rows))
            rank = dist.get_rank()
            dist.destroy_process_group()
        torch.save(model.state_dict(), f"{rank}.pt")
        if rank == 0:
            LibraryTrainer(devices=1).test(model)
        assert trainer.strategy.plan.world_size == 2
        assert "lightning" not in sys.modules
        """
    )
    assert_same_weights(torch.load("0.pt"), torch.load("1.pt"), tolerance=0)


def test_importing_changes_nothing():
    connector = sys.modules["lightning.pytorch.trainer.trainer"]._AcceleratorConnector
    assert connector.__module__.startswith("lightning.pytorch")
