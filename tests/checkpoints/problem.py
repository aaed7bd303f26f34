"""One small training problem, as a plain loop, as a LightningModule, and in plain PyTorch for the right answer."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROWS = 48
GLOBAL_BATCH = 6


def dataset():
    """Without random draws, so that the stored checkpoints fit it under any release of torch."""
    inputs = torch.sin(torch.arange(ROWS * 5.0).reshape(ROWS, 5) ** 1.5 % 7)
    return TensorDataset(inputs, torch.cos(inputs.flip(1) * 3))


def loader(ranks=1, **options):
    return DataLoader(dataset(), batch_size=GLOBAL_BATCH // ranks, **options)


class Net(nn.Module):
    """Tied and frozen parameters, a buffer, and sizes that neither 2 nor 3 divides."""

    def __init__(self, width=7, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(5, width)
        self.left = nn.Linear(width, width)
        self.right = nn.Linear(width, width)
        self.right.weight = self.left.weight
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.dropout = nn.Dropout(dropout)
        self.last = nn.Linear(width, 5)
        self.register_buffer("gain", torch.linspace(0.5, 1.5, 5))
        for index, parameter in enumerate(self.parameters()):
            values = torch.sin(torch.arange(float(parameter.numel())) * (index + 1.3)) / 2
            parameter.detach().copy_(values.view_as(parameter))

    def forward(self, inputs, targets):
        hidden = self.right(self.left(self.first(inputs).tanh()).tanh())
        return (self.last(self.dropout(self.frozen(hidden).tanh())) * self.gain - targets).square().mean()


def make_optimizer(model):
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for name, parameter in trained if "weight" in name]},
        {"params": [parameter for name, parameter in trained if "bias" in name], "lr": 0.05, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-2, weight_decay=0.1)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.8)


class Module(pl.LightningModule):
    def __init__(self, width=7, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(width, dropout)

    def forward(self, *batch):
        return self.net(*batch)

    def training_step(self, batch):
        return self(*batch)

    def test_step(self, batch):
        self.log("loss", self(*batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = make_optimizer(self)
        return [optimizer], [{"scheduler": make_scheduler(optimizer), "interval": "step"}]


def reference(steps):
    """The checkpoint of one plain process after ``steps`` steps."""
    model = Module()
    optimizer = make_optimizer(model)
    scheduler = make_scheduler(optimizer)
    batches = list(loader())
    for step in range(steps):
        model(*batches[step % len(batches)]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return {
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [scheduler.state_dict()],
    }


def assert_state_after(checkpoint, steps):
    expected = reference(steps)
    torch.testing.assert_close(dict(checkpoint["state_dict"]), dict(expected["state_dict"]), atol=1e-5, rtol=0)
    (saved,), (wanted,) = checkpoint["optimizer_states"], expected["optimizer_states"]
    torch.testing.assert_close(saved["state"], wanted["state"], atol=1e-5, rtol=0)
    assert saved["param_groups"] == wanted["param_groups"]
    assert checkpoint["lr_schedulers"] == expected["lr_schedulers"]


def plain_loop(strategy, source, target, until, dropout=0.0, shuffle=False):
    """Resume from ``source``, train up to step ``until``, and save to ``target``."""
    torch.manual_seed(strategy.rank if source is None else 99)
    model, optimizer = strategy.setup(lambda: Module(dropout=dropout), make_optimizer)
    items = {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}
    batches = strategy.shard(loader(strategy.data_replica[1], shuffle=shuffle))
    step = 0 if source is None else strategy.load(source, **items)["step"]
    while step < until:
        for batch in batches:
            strategy.backward(model(*batch))
            strategy.step(optimizer)
            items["scheduler"].step()
            step += 1
            if step == until:
                strategy.save(target, step=step, **items)
                break
