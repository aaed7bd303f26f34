"""Lightning's accelerator, precision, cluster and checkpoint plugins."""

import os
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch import plugins
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.plugins import environments

import rankwise
from rankwise import ConfigurationError
from rankwise.clusters import Topology
from rankwise.clusters.local import Local
from tests.flags import ON_CPU, TWO_RANKS
from tests.health.jobs import free_port
from tests.lightning.projects import Model, assert_same_weights, loader, trained_by_stock, two_ranks


def build(**flags):
    return rankwise.Trainer(**ON_CPU | flags)


# Accelerators.


class Reporting(CPUAccelerator):
    def get_device_stats(self, device):
        return {"heat": 3}

    def setup_device(self, device):
        self.device = device


class Marking(CPUAccelerator):
    """Picks its own devices, so it is more than a CPU to us."""

    @staticmethod
    def auto_device_count():
        return 2

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("cpu", index) for index in range(devices)]

    def setup_device(self, device):
        Path(f"device-{device.index}").touch()


def test_a_subclass_of_lightnings_accelerator_is_kept_and_called():
    trainer = build(accelerator=Reporting(), max_steps=1)
    trainer.fit(Model(), loader())
    assert trainer.accelerator.device == torch.device("cpu")
    assert (trainer.strategy.plan.accelerator, trainer.accelerator.get_device_stats("cpu")) == ("cpu", {"heat": 3})


def test_a_third_partys_accelerator_picks_and_sets_up_the_devices(request):
    AcceleratorRegistry.register("marking", Marking)
    request.addfinalizer(lambda: AcceleratorRegistry.remove("marking"))
    model = Model()
    two_ranks(accelerator="marking", devices="auto", max_epochs=1).fit(model, loader(2))
    assert sorted(path.name for path in Path().glob("device-*")) == ["device-0", "device-1"]
    assert_same_weights(model, trained_by_stock(max_epochs=1))


# Precision.


class Rounding(plugins.MixedPrecision):
    @contextmanager
    def forward_context(self):
        yield

    def convert_input(self, data):
        return [tensor.round() for tensor in data]


class Stepping(plugins.Precision):
    def optimizer_step(self, optimizer, model, closure, **kwargs):
        raise NotImplementedError


class OwnScaler(torch.amp.GradScaler):
    pass


@pytest.mark.parametrize(
    "make",
    [
        plugins.Precision,
        plugins.DoublePrecision,
        lambda: plugins.HalfPrecision("bf16-true"),
        lambda: plugins.MixedPrecision("bf16-mixed", "cpu"),
        lambda: plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3)),
        lambda: Rounding("bf16-mixed", "cpu"),
    ],
    ids=["32", "64", "bf16-true", "bf16-mixed", "own scaler", "own contexts"],
)
def test_a_precision_plugin_gives_the_weights_that_it_gives_under_lightning(make):
    plugin, model = make(), Model()
    expected = trained_by_stock(plugins=plugin, max_epochs=3)
    trainer = build(plugins=[make()], max_epochs=3)
    trainer.fit(model, loader())
    assert trainer.precision == plugin.precision
    assert_same_weights(model, expected, tolerance=0)


def test_our_own_objects_are_plugins_too():
    precision, cluster = rankwise.Precision("mine", dtype=torch.float64), Local()
    parts = build(plugins=[precision, cluster, plugins.TorchSyncBatchNorm()]).strategy.plan
    assert (parts.parts.precision, parts.parts.cluster, parts.sync_batchnorm) == (precision, cluster, True)


class OwnLayerSync(plugins.TorchSyncBatchNorm):
    pass


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"plugins": Stepping()}, r"Stepping\(...\) overrides optimizer_step"),
        ({"plugins": Rounding("bf16-mixed", "cpu"), "strategy": "fsdp"}, "converts the model in its own way"),
        ({"plugins": plugins.MixedPrecision("bf16-mixed", "cuda")}, "device='cuda', but the accelerator is 'cpu'"),
        ({"plugins": plugins.MixedPrecision("16-mixed", "cpu", OwnScaler("cpu"))}, "scaler=OwnScaler"),
        ({"plugins": plugins.DoublePrecision(), "precision": "bf16-mixed"}, "but precision='bf16-mixed' was passed"),
        ({"plugins": [plugins.DoublePrecision(), plugins.Precision()]}, r"but plugins=DoublePrecision\(...\) means"),
        ({"plugins": OwnLayerSync()}, r"OwnLayerSync\(...\) cannot be honoured"),
        ({"plugins": [3]}, "plugins=3 is not a plugin"),
    ],
)
def test_a_plugin_that_we_cannot_honour_is_named(flags, message):
    with pytest.raises(ConfigurationError, match=message):
        build(**flags)


# Checkpoints.


class Reversed(plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, str(path)[::-1])


def test_a_checkpoint_plugin_does_the_saving():
    trainer, model = build(plugins=Reversed(), max_epochs=1), Model()
    trainer.fit(model, loader())
    trainer.save_checkpoint("abc")
    assert_same_weights(torch.load("cba")["state_dict"], model)


# Clusters.


def test_slurm_environment_sets_the_requeue_signal_and_needs_no_slurm():
    def requeue_signal(**options):
        return build(plugins=environments.SLURMEnvironment(**options)).strategy.plan.options.requeue_signal

    assert requeue_signal() == signal.SIGUSR1
    assert requeue_signal(requeue_signal=signal.SIGHUP) == signal.SIGHUP
    assert requeue_signal(auto_requeue=False) is None
    with pytest.raises(ConfigurationError, match="but requeue_signal=None was passed"):
        build(plugins=environments.SLURMEnvironment(requeue_signal=signal.SIGHUP), requeue_signal=None)


SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "SLURM_STEP_NODELIST": "localhost",
}


def test_slurm_environment_follows_slurm_and_lightning_environment_keeps_it_out():
    os.environ.update(SRUN)
    followed = build(plugins=environments.SLURMEnvironment(auto_requeue=False)).strategy.plan
    ignored = build(plugins=environments.LightningEnvironment()).strategy.plan
    assert [(plan.cluster, plan.world_size) for plan in (followed, ignored)] == [("slurm", 2), ("local", 1)]


@pytest.fixture
def lsf(tmp_path):
    (tmp_path / "ranks").write_text(f"launch-node\n127.0.0.1\n127.0.0.1\n{socket.gethostname()}\n")
    place = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
    os.environ.update({f"JSM_NAMESPACE_{name}": value for name, value in place.items()})
    os.environ.update(LSB_JOBID="2345", LSB_DJOB_RANKFILE=str(tmp_path / "ranks"))


@pytest.fixture(autouse=True)
def lightnings_rank(monkeypatch):
    """A plan for another rank than zero tells Lightning so, for the whole process."""
    monkeypatch.setattr("lightning.pytorch.utilities.rank_zero_only.rank", 0)


@pytest.mark.usefixtures("lsf")
def test_lsf_is_detected():
    layout = build().strategy.plan.layout
    assert layout.topology == Topology(rank=3, world_size=4, local_rank=1, local_size=2, node_rank=1, num_nodes=2)
    assert (layout.external, layout.address, layout.port) == (True, "127.0.0.1", 10345)


@pytest.mark.usefixtures("lsf")
def test_flags_that_contradict_lsf_and_a_missing_rank_file_are_named():
    with pytest.raises(ConfigurationError, match=r"devices=4 .* but LSFEnvironment reports 4 ranks, 2 a node"):
        build(devices=4)
    os.environ["LSB_DJOB_RANKFILE"] = "gone"
    with pytest.raises(ConfigurationError, match="LSB_DJOB_RANKFILE='gone'"):
        build()


def test_a_missing_kubeflow_variable_is_named():
    os.environ["RANK"] = "0"
    with pytest.raises(ConfigurationError, match="KubeflowEnvironment cannot place this process: 'WORLD_SIZE' is not"):
        build(plugins=environments.KubeflowEnvironment())


def fit_as_a_pod(strategy, port):
    """Each spawned process forgets that we started it, and is told its place as Kubeflow would."""
    rank = strategy.rank
    torch.distributed.destroy_process_group()
    for name in [name for name in os.environ if "RANK" in name or "WORLD_SIZE" in name]:
        del os.environ[name]
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    trainer, model = build(plugins=environments.KubeflowEnvironment(), max_epochs=1, timeout=60), Model()
    trainer.fit(model, loader(2))
    return trainer.strategy.core.gather_objects((trainer.node_rank, trainer.num_nodes, model.state_dict()))


def test_kubeflow_pods_train_as_one_job():
    pods = rankwise.connect(**TWO_RANKS).launch(fit_as_a_pod, free_port())
    assert [pod[:2] for pod in pods] == [(0, 2), (1, 2)]
    for *_, weights in pods:
        assert_same_weights(weights, trained_by_stock(max_epochs=1))


class OwnEnvironment(environments.LightningEnvironment):
    main_port = 0
    queue = "short"

    def teardown(self):
        Path(f"left-{self.global_rank()}-of-{self.world_size()}").touch()


def test_an_environment_that_starts_no_processes_has_us_start_them():
    environment, model = OwnEnvironment(), Model()
    environment.main_port = free_port()
    trainer = two_ranks(plugins=environment, max_epochs=1)
    assert (trainer.strategy.plan.layout.port, trainer.strategy.cluster_environment.queue) == (
        environment.main_port,
        "short",
    )
    trainer.fit(model, loader(2))
    assert sorted(path.name for path in Path().glob("left-*")) == ["left-0-of-2", "left-1-of-2"]
    assert_same_weights(model, trained_by_stock(max_epochs=1))
