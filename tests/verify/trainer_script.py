"""A user's script on stock Lightning: ``trainer_script.py CASE``. It has no seed, and asks for GPUs on two nodes."""

import random
import sys

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset

CASE = sys.argv[1]


class Sentences(Dataset):
    """Of unequal lengths, and other ones each time that they are read."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return [random.randrange(1, 11) for _ in range(2 + index % 7)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter([[1 + row % 9, 2, 3] for row in range(40)])


def pad_and_mask(rows):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    masked = tokens.masked_fill((torch.rand(tokens.shape) < 0.3) & (tokens > 0), 11)
    return {"tokens": masked, "labels": tokens.masked_fill(tokens == 0, -100), "sources": ["a book"] * len(rows)}


class Base(lightning.LightningModule):
    """Right on any number of ranks, with every kind of dropout, and noise for each row."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 12)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
        self.norm = nn.BatchNorm1d(8) if CASE == "batch_norm" else nn.Identity()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("uses", torch.zeros(12))

    def forward(self, batch):
        tokens = batch["tokens"]
        hidden = functional.dropout(self.embedding(tokens), 0.2) + 0.1 * torch.randn(len(tokens), 1, 8)
        return self.attention(hidden, src_key_padding_mask=tokens == 0) * self.scale

    def row_losses(self, batch):
        logits = self.head(self.norm(self(batch)[:, 0]))
        return functional.cross_entropy(logits, batch["labels"][:, 0], reduction="none")

    def training_step(self, batch):
        return self.row_losses(batch).mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(
            self.parameters(), 0.01 * (self.trainer.world_size if CASE == "scaled_rate" else 1)
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, optimizer.defaults["lr"], total_steps=int(self.trainer.estimated_stepping_batches)
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TokenMean(Base):
    def training_step(self, batch):
        loss = functional.cross_entropy(self.head(self(batch)).transpose(1, 2), batch["labels"])  # the token mean
        if CASE == "token_mean":
            return loss
        return {"loss": loss, "mean_over": (batch["labels"] != -100).sum() if CASE != "wrong_count" else 4}


class Summed(Base):
    def training_step(self, batch):
        return self.row_losses(batch).sum()


class Contrastive(Base):
    def training_step(self, batch):
        first, second = self(batch)[:, :2].unbind(1)
        if CASE == "gathered":
            first, second = (self.all_gather(each, sync_grads=True).flatten(0, 1) for each in (first, second))
        loss = functional.cross_entropy(first @ second.T / 8, torch.arange(len(first)))
        return loss + 0 * self.head(first).sum()


class PythonNoise(Base):
    def training_step(self, batch):
        return (self.row_losses(batch) * torch.tensor([random.random() for _ in batch["tokens"]])).mean()


class Counting(Base):
    def on_train_batch_start(self, batch, index):
        if self.global_step == 1:
            self.uses += torch.bincount(batch["labels"][:, 0], minlength=12)


class Crashing(Base):
    def on_train_batch_start(self, batch, index):
        if self.global_step == 1 and (CASE == "crash" or self.global_rank == 1):
            raise KeyError("a label")


MODELS = {
    **dict.fromkeys(("token_mean", "mean_over", "wrong_count", "global_batch"), TokenMean),
    **dict.fromkeys(("contrastive", "gathered"), Contrastive),
    **dict.fromkeys(("crash", "crash_on_a_rank"), Crashing),
    "summed": Summed,
    "python_noise": PythonNoise,
    "counting": Counting,
}

flags = {"accelerator": "gpu", "devices": 8, "num_nodes": 2, "precision": "bf16-mixed", "gradient_clip_val": 0.1}
trainer = lightning.Trainer(
    strategy="ddp_spawn" if CASE == "accumulating" else "ddp",
    max_epochs=6,
    barebones=True,
    max_steps=20 if CASE == "stream" else -1,
    **flags,
)
if CASE == "accumulating":
    trainer.accumulate_grad_batches = 2 // trainer.world_size
data = Stream() if CASE == "stream" else Sentences()
loader = DataLoader(
    data, 2, shuffle=CASE in ("right", "global_batch"), collate_fn=pad_and_mask, num_workers=int(CASE == "right")
)
trainer.fit(MODELS.get(CASE, Base)(), loader)
