"""Lightning 1.x's flags on ``rankwise.Trainer``."""

import sys
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy

import rankwise
from rankwise import ConfigurationError
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.translation.legacy import Modernised
from rankwise.rank_zero import RankwiseDeprecationWarning
from tests.flags import QUIET
from tests.lightning.projects import Model, assert_same_weights, loader, stock_trainer, trained_by_stock
from tests.loopback import on_loopback
from tests.processes import run, write_script

pytestmark = pytest.mark.filterwarnings("ignore:.*Lightning 1.x")


def modernised(**flags):
    return Modernised(Namespace("lightning.pytorch"), flags)


def build(**flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = rankwise.Trainer(**flags)
    return trainer, [each for each in caught if "Lightning 1.x" in str(each.message)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"gpus": 2}, {"accelerator": "gpu", "devices": 2}),
        ({"gpus": -1}, {"accelerator": "gpu", "devices": -1}),
        ({"gpus": [0]}, {"accelerator": "gpu", "devices": [0]}),
        ({"gpus": "1,3"}, {"accelerator": "gpu", "devices": "1,3"}),
        ({"gpus": 0}, {"accelerator": "cpu"}),
        ({"gpus": []}, {"accelerator": "cpu"}),
        ({"num_processes": 3}, {"accelerator": "cpu", "devices": 3}),
        ({"tpu_cores": 8}, {"accelerator": "tpu", "devices": 8}),
        ({"distributed_backend": "ddp2"}, {"strategy": "ddp2"}),
        ({"accelerator": "horovod"}, {"strategy": "horovod"}),
        ({"accelerator": "ddp_cpu"}, {"accelerator": "cpu", "strategy": "ddp_spawn"}),
        ({"strategy": "ddp_cpu"}, {"accelerator": "cpu", "strategy": "ddp_spawn"}),
        ({"replace_sampler_ddp": False}, {"use_distributed_sampler": False}),
        ({"amp_level": "O0"}, {"precision": "32-true"}),
        ({"amp_level": "O1"}, {"precision": "16-mixed"}),
        ({"amp_level": "O2"}, {"precision": "16-mixed"}),
        ({"amp_level": "O3"}, {"precision": "16-true"}),
        ({"checkpoint_callback": False}, {"enable_checkpointing": False}),
        ({"progress_bar_refresh_rate": 0}, {"enable_progress_bar": False}),
        ({"reload_dataloaders_every_epoch": True}, {"reload_dataloaders_every_n_epochs": 1}),
        ({"terminate_on_nan": True}, {"detect_anomaly": True}),
    ],
    ids=str,
)
def test_each_flag_is_translated_with_one_warning_that_shows_the_modern_spelling(old, new):
    result = modernised(**old)
    assert result.keywords == new
    [warning] = result.warnings
    assert all(f"{name}={value!r}" in warning for name, value in (*old.items(), *new.items()))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"gpus": None, "tpu_cores": None, "amp_level": None, "auto_select_gpus": False}, {}),
        ({"gpus": 2, "num_processes": 1}, {"accelerator": "gpu", "devices": 2}),
        ({"gpus": 0, "num_processes": 2}, {"accelerator": "cpu", "devices": 2}),
        ({"gpus": 0, "tpu_cores": 8}, {"accelerator": "tpu", "devices": 8}),
        ({"gpus": [0, 2], "devices": 2, "accelerator": "cuda"}, {"accelerator": "cuda", "devices": [0, 2]}),
        ({"accelerator": "xla"}, {"accelerator": "xla"}),
        ({"plugins": "deepspeed_stage_2"}, {"strategy": "deepspeed_stage_2", "plugins": []}),
        ({"accelerator": "ddp", "plugins": ["ddp_sharded"]}, {"strategy": "ddp_sharded", "plugins": []}),
        (
            {"accelerator": "ddp_cpu", "plugins": "ddp_sharded"},
            {"accelerator": "cpu", "strategy": "ddp_sharded", "launcher": "spawn", "plugins": []},
        ),
        ({"precision": 16, "amp_backend": "apex", "amp_level": "O3"}, {"precision": "16-true"}),
        ({"precision": 32, "amp_backend": "native", "amp_level": "O2"}, {"precision": 32}),
    ],
    ids=str,
)
def test_flags_combine_as_they_did(old, new):
    assert modernised(**old).keywords == new


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpus": 2, "devices": 4}, "gpus=2 means devices=2, but devices=4 was passed"),
        ({"gpus": 2, "accelerator": "cpu"}, "gpus=2 means accelerator='gpu', but accelerator='cpu' was passed"),
        ({"gpus": 0, "accelerator": "gpu"}, "gpus=0 means accelerator='cpu'"),
        ({"gpus": 2, "num_processes": 4}, "num_processes=4 means accelerator='cpu', but gpus=2 means"),
        ({"gpus": 1, "tpu_cores": 8}, "tpu_cores=8 means accelerator='tpu', but gpus=1 means"),
        ({"accelerator": "ddp", "strategy": "fsdp"}, "but strategy='fsdp' was passed"),
        ({"accelerator": "dp", "distributed_backend": "ddp"}, "but distributed_backend='ddp' means"),
        ({"accelerator": "horovod", "plugins": "deepspeed"}, "but accelerator='horovod' means"),
        ({"replace_sampler_ddp": False, "use_distributed_sampler": True}, "use_distributed_sampler=True was passed"),
        ({"amp_level": "O2", "precision": "bf16-mixed"}, "precision='bf16-mixed' was passed"),
        ({"checkpoint_callback": False, "enable_checkpointing": True}, "enable_checkpointing=True was passed"),
        ({"progress_bar_refresh_rate": 5, "enable_progress_bar": False}, "enable_progress_bar=False was passed"),
        ({"progress_bar_refresh_rate": 5, "callbacks": [TQDMProgressBar(2)]}, "another refresh rate"),
        ({"reload_dataloaders_every_epoch": True, "reload_dataloaders_every_n_epochs": 2}, "n_epochs=2 was passed"),
        ({"terminate_on_nan": True, "detect_anomaly": False}, "detect_anomaly=False was passed"),
        ({"gpus": "two"}, "gpus='two' stands for devices="),
        ({"amp_level": "02"}, "with the letter O"),
        ({"amp_backend": "nvidia"}, "amp_backend='nvidia' is not known"),
        ({"plugins": "ddp_shared"}, "Did you mean 'ddp_sharded'"),
        ({"terminate_on_nan": "no"}, "is not a boolean"),
        ({"progress_bar_refresh_rate": -1}, "is not a number of batches"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_conflicts_and_bad_values_are_errors_that_show_both_sides(flags, message):
    with pytest.raises(ConfigurationError, match=message):
        rankwise.Trainer(**flags)


def test_warnings_point_at_the_callers_line_and_say_what_changed_meaning():
    trainer, caught = build(accelerator="ddp", num_processes=2)
    assert [each.category for each in caught] == [RankwiseDeprecationWarning, RankwiseDeprecationWarning, UserWarning]
    assert {each.filename for each in caught} == {__file__}
    assert "strategy='ddp_find_unused_parameters_true'" in str(caught[-1].message)
    assert (trainer.world_size, trainer.num_gpus, trainer.training_type_plugin) == (2, 0, trainer.strategy)


def test_none_and_numbers_for_booleans_mean_what_they_did():
    plan = rankwise.Trainer(strategy=None, devices=None, accelerator=None, gpus=0, sync_batchnorm=1).strategy.plan
    assert (plan.strategy, plan.accelerator, plan.sync_batchnorm) == ("single_device", "cpu", True)


def test_modern_flags_get_no_warning():
    assert build(strategy="ddp", accelerator="cpu", devices=2)[1] == []


def test_a_strategy_object_among_the_plugins_keeps_its_options():
    trainer, caught = build(accelerator="ddp", plugins=[DDPStrategy(find_unused_parameters=True)], num_processes=2)
    assert trainer.strategy.core.find_unused_parameters is True
    assert {each.category for each in caught} == {RankwiseDeprecationWarning}


def test_callback_flags_add_to_a_copy_of_the_users_list():
    own, checkpoint = [], ModelCheckpoint(save_last=True)
    trainer = rankwise.Trainer(callbacks=own, checkpoint_callback=checkpoint, progress_bar_refresh_rate=10)
    assert (trainer.checkpoint_callbacks, trainer.progress_bar_callback.refresh_rate, own) == ([checkpoint], 10, [])


def test_auto_select_gpus_asks_lightning_for_free_ones(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.accelerators.CUDAAccelerator.auto_device_count", lambda: 4)
    monkeypatch.setattr("lightning.pytorch.accelerators.find_usable_cuda_devices", lambda count: [1, 3][:count])
    assert modernised(gpus=2, auto_select_gpus=True).keywords["devices"] == [1, 3]
    assert modernised(gpus=[0, 2], auto_select_gpus=True).keywords["devices"] == [0, 2]


def test_one_gpu_a_process_under_horovodrun_leaves_devices_to_the_launcher(monkeypatch):
    for name, value in {
        "RANK": 0,
        "SIZE": 2,
        "LOCAL_RANK": 0,
        "LOCAL_SIZE": 2,
        "CROSS_RANK": 0,
        "CROSS_SIZE": 1,
    }.items():
        monkeypatch.setenv(f"HOROVOD_{name}", str(value))
    assert modernised(distributed_backend="horovod", gpus=1).keywords == {"strategy": "horovod", "accelerator": "gpu"}


def test_resume_from_checkpoint_serves_the_first_fit_only():
    first = stock_trainer(max_epochs=1)
    first.fit(Model(), loader())
    first.save_checkpoint("first.ckpt")
    trainer, model = rankwise.Trainer(resume_from_checkpoint="first.ckpt", gpus=0, max_epochs=2, **QUIET), Model()
    with pytest.raises(ConfigurationError, match=r"ckpt_path='other.ckpt'.*resume_from_checkpoint='first.ckpt'"):
        trainer.fit(model, loader(), ckpt_path="other.ckpt")
    trainer.fit(model, loader())
    assert_same_weights(model, trained_by_stock(max_epochs=2))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, loader())
    assert (trainer.ckpt_path, trainer.global_step) == (None, 12)


def test_terminate_on_nan_stops_training():
    model = Model()
    model.head.bias.data.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="nan"):
        rankwise.Trainer(terminate_on_nan=True, gpus=0, max_epochs=1, **QUIET).fit(model, loader())


@pytest.mark.horovod
def test_a_1_x_script_runs_under_horovodrun(tmp_path):
    script = write_script(
        """
        import torch
        from lightning.pytorch.callbacks import LearningRateMonitor
        from lightning.pytorch.loggers import TensorBoardLogger
        from rankwise import Trainer
        from tests.lightning.projects import Model, loader

        trainer = Trainer(
            accelerator="horovod", gpus=0, callbacks=[LearningRateMonitor()], max_epochs=2,
            logger=TensorBoardLogger("logs"), log_every_n_steps=5, resume_from_checkpoint=None,
            checkpoint_callback=True, num_sanity_val_steps=0, reload_dataloaders_every_epoch=False,
            progress_bar_refresh_rate=10, terminate_on_nan=True, profiler="simple",
        )
        model = Model()
        trainer.fit(model, loader(2), loader(2))
        assert (trainer.strategy.plan.strategy, trainer.world_size, trainer.num_gpus) == ("horovod", 2, 0)
        torch.save(model.state_dict(), f"{trainer.global_rank}.pt")
        """
    )
    horovodrun = (sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", 2)
    output = run(*on_loopback(*horovodrun, sys.executable, script)).stdout
    assert output.count("is Lightning 1.x's spelling") == 7
    assert output.count("Horovod(scale_lr=True)") == 1
    [checkpoint] = (tmp_path / "logs/lightning_logs/version_0/checkpoints").iterdir()
    for weights in (torch.load("0.pt"), torch.load("1.pt"), torch.load(checkpoint)["state_dict"]):
        assert_same_weights(weights, trained_by_stock(max_epochs=2))
