"""A tagger whose rows have unequal numbers of labels, and what one process makes of it."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from rankwise.strategies import FSDP, DeepSpeed
from tests.flags import QUIET

CLIP = 0.4
TRAIN, SKIP_LATE, SKIP_EARLY, POISON = range(4)
"""What a step does with a batch: train, return None after or before its forward, or meet NaN and count 0."""


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 5), nn.Tanh())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.head = nn.Linear(3, 5), nn.ModuleList([Block(), Block()]), nn.Linear(5, 4)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def engine(name):
    if name == "fsdp":
        return FSDP(auto_wrap_policy={Block})
    sharding_all = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    return DeepSpeed(config=sharding_all) if name == "deepspeed_stage_3" else name


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=0.1)


def make_rows(count, *, empty=(), fates=None):
    generator = torch.Generator().manual_seed(1)
    rows = []
    for index in range(count):
        x, labels = torch.randn(6, 3, generator=generator), torch.randint(4, (6,), generator=generator)
        labels[0 if index in empty else 1 + index * index % 6 :] = -100
        fate = (fates or {}).get(index, TRAIN)
        rows.append({"x": x * torch.nan if fate == POISON else x, "labels": labels, "fate": fate, "index": index})
    return rows


def mean_over_tokens(model, batch):
    """0 / 0 without labels, which makes every gradient NaN."""
    labels = batch["labels"]
    each = nn.functional.cross_entropy(model(batch["x"]).float().transpose(1, 2), labels.clamp(min=0), reduction="none")
    count = (labels != -100).sum()
    return (each * (labels != -100)).sum() / count, count * (batch["fate"] != POISON).all()


def mean_over_rows(model, batch):
    return (model(batch["x"]).float() - 1).square().mean(), len(batch["x"])


def one_process(rows, step_rows, loss_of=mean_over_tokens, *, epochs=1, decay=1.0, model=None):
    """The weights after steps on ``step_rows`` rows each, without those that are skipped."""
    model = model or Tagger()
    optimizer = sgd(model)
    for start in [*range(0, len(rows), step_rows)] * epochs:
        kept = [row for row in rows[start : start + step_rows] if row["fate"] == TRAIN]
        loss, count = loss_of(model, torch.utils.data.default_collate(kept)) if kept else (None, 0)
        if count:
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= decay
    return model.state_dict()


def assert_same(weights, expected, tolerance=2e-6):
    found = {name.removeprefix("model."): value.float().cpu() for name, value in weights.items()}
    torch.testing.assert_close(found, dict(expected), atol=tolerance, rtol=0)


class Task(pl.LightningModule):
    def __init__(self, loss_of=mean_over_tokens, *, counted=True, decay=1.0):
        super().__init__()
        self.model, self.loss_of, self.counted, self.decay = Tagger(), loss_of, counted, decay

    def training_step(self, batch):
        if (batch["fate"] == SKIP_EARLY).any():
            return None
        loss, count = self.loss_of(self.model, batch)
        if (batch["fate"] == SKIP_LATE).any():
            return None
        return {"loss": loss, "mean_over": count} if self.counted else loss

    def configure_optimizers(self):
        optimizer = sgd(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(task, rows, batch_size, strategy="ddp", devices=2, ckpt_path=None, validation=None, **flags):
    flags = {"max_epochs": 1, "gradient_clip_val": CLIP, "num_sanity_val_steps": 0, **QUIET, **flags}
    if devices > 1 or strategy != "auto":
        flags |= {"launcher": "spawn", "timeout": 40}
    trainer = rankwise.Trainer(devices=devices, strategy=engine(strategy), **{"accelerator": "cpu", **flags})
    loader = rows if isinstance(rows, DataLoader) else DataLoader(rows, batch_size)
    trainer.fit(task, loader, validation, ckpt_path=ckpt_path)
    return trainer


def launch(function, *args, strategy="ddp", devices=2, **flags):
    if devices > 1 or strategy != "auto":
        flags |= {"launcher": "spawn", "timeout": 40}
    flags = {"accelerator": "cpu", **flags}
    return rankwise.connect(devices=devices, strategy=engine(strategy), **flags).launch(function, *args)
