"""A small awkward model, plain PyTorch to compare with, and a way to try several engines in one launch."""

from contextlib import nullcontext

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise
from rankwise.launchers.spawn import preload
from rankwise.strategies import DeepSpeed
from tests.flags import QUIET

# DeepSpeed imports the last three when an engine first starts, which would cost every launch seconds.
preload(__name__, "deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed.runtime.superoffload.superoffload_stage3")
preload("deepspeed.module_inject.auto_ep_layer")

ROWS = 12
# Small parameters would otherwise stay whole, and the whole model would fit in one bucket.
TIGHT = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 60}}
ENGINES = {
    "0": {"stage": 0},
    "1": {"stage": 1},
    "1 offload": {"stage": 1, "offload_optimizer": True},
    "2": {"stage": 2, "config": TIGHT},
    "2 offload": {"stage": 2, "offload_optimizer": True},
    "3": {"stage": 3, "config": TIGHT, "sub_group_size": 30},
    "3 offload": {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
}
STAGES = ("1", "2", "3")


class Net(nn.Module):
    """Tied, frozen, scalar and sometimes unused parameters, a buffer, and sizes that 2 and 3 do not divide."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.norm = nn.LayerNorm(7)
        self.extra = nn.Linear(7, 7)
        self.never = nn.Linear(7, 1)
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 7))

    def forward(self, tokens, labels, extra=True):
        hidden = self.norm(self.frozen(self.embed(tokens)) * self.scale)
        if extra:
            hidden = hidden + self.extra(hidden).tanh()
        return nn.functional.cross_entropy((self.head(hidden) * self.temperature).float(), labels)


def make_net(seed=0):
    torch.manual_seed(seed)
    return Net()


def adam(model):
    """Two groups, split by shape as most projects do. The large eps lets a wrong gradient scale show."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    return torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.2}, {"params": others, "lr": 0.02}], 0.05, eps=0.01
    )


def rows(step):
    return torch.randint(11, (2, ROWS), generator=torch.Generator().manual_seed(step))


def batch(strategy, step):
    return [column.chunk(strategy.world_size)[strategy.rank] for column in rows(step)]


def train(strategy, model, optimizer, steps, **clipping):
    for step in steps:
        strategy.backward(model(*batch(strategy, step), extra=step != 1))
        strategy.step(optimizer, **clipping)


def outcome(model, optimizer):
    return {"weights": dict(model.state_dict()), "moments": optimizer.state_dict()["state"]}


class PlainTorch:
    """The plain loop's methods in one process, with nothing of rankwise."""

    rank, world_size = 0, 1
    accumulate = staticmethod(nullcontext)

    def setup(self, make_model, make_optimizer):
        model = make_model()
        return model, make_optimizer(model)

    def backward(self, loss, **options):
        loss.backward(**options)

    def step(self, optimizer, clip_norm=None, clip_value=None):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if clip_value:
            nn.utils.clip_grad_value_(parameters, clip_value)
        if clip_norm:
            nn.utils.clip_grad_norm_(parameters, clip_norm)
        optimizer.step()
        optimizer.zero_grad()


def on_ranks(function, *args, devices=2):
    """Rank zero's result of ``function(*args)``, in which the ranks can connect strategies and make Trainers."""
    job = rankwise.connect(strategy="ddp", accelerator="cpu", devices=devices, launcher="spawn", timeout=40)
    return job.launch(_call, function, args)


def _call(strategy, function, args):
    return function(*args)


def connect(options, **flags):
    """Inside ``on_ranks``."""
    strategy = DeepSpeed(**(ENGINES[options] if isinstance(options, str) else options))
    return rankwise.connect(strategy=strategy, accelerator="cpu", devices=torch.distributed.get_world_size(), **flags)


def under_each(scenario, engines=tuple(ENGINES), *, devices=2, **flags):
    """``scenario(strategy)`` by engine name."""
    return on_ranks(_under_each, scenario, engines, flags, devices=devices)


def _under_each(scenario, engines, flags):
    results = {}
    for name in engines:
        try:
            results[name] = connect(name, **flags).launch(scenario)
        except Exception as error:
            raise AssertionError(f"under stage {name}") from error
    return results


def assert_all_close(results, expected, tolerance=1e-5):
    for name, found in results.items():
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, msg=f"stage {name}: {{}}".format)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.net = make_net()

    def training_step(self, batch):
        return self.net(*batch)

    def validation_step(self, batch):
        self.log("loss", self.net(*batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return float(self.net(*batch))

    def configure_optimizers(self):
        return adam(self.net)


def loader(steps, ranks):
    """The batches of ``rows``, one after another."""
    return DataLoader(TensorDataset(*torch.cat([rows(step) for step in steps], dim=1)), ROWS // ranks)


def trainer(options, **flags):
    """Inside ``on_ranks``."""
    strategy = DeepSpeed(**(ENGINES[options] if isinstance(options, str) else options))
    devices = torch.distributed.get_world_size()
    return rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=devices, **{"max_epochs": 1} | QUIET | flags)
