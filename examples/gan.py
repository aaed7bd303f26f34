"""A GAN: two networks, two optimizers and manual optimization, on any number of devices.

The generator learns to turn noise into points from a tilted Gaussian. Each half of a step leaves the other network
without gradients, which needs no ``find_unused_parameters`` here: with several optimizers it is the default.

    python examples/gan.py --devices 2
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

import rankwise

NOISE = 4
MEAN = torch.tensor([2.0, -1.0])
SHAPE = torch.tensor([[0.8, 0.4], [0.0, 0.3]])


def points_and_noise(rows):
    """The noise is part of the data, so that a run does not depend on how many ranks draw it."""
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(rows, 2, generator=generator) @ SHAPE + MEAN
    return TensorDataset(points, torch.randn(rows, NOISE, generator=generator))


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = network(NOISE, 2), network(2, 1)

    def training_step(self, batch):
        real, noise = batch
        for_generator, for_critic = self.optimizers()
        fake = self.generator(noise)

        critic_loss = softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean()
        self.descend(for_critic, critic_loss)

        self.toggle_optimizer(for_generator)
        generator_loss = softplus(-self.critic(fake)).mean()
        self.descend(for_generator, generator_loss)
        self.untoggle_optimizer(for_generator)

        self.log_dict({"critic": critic_loss, "generator": generator_loss}, prog_bar=True, sync_dist=True)

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        rates = ((self.generator, 1e-3), (self.critic, 1e-2))
        return [torch.optim.Adam(part.parameters(), rate, betas=(0.5, 0.99), eps=1e-4) for part, rate in rates]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--batch-size", type=int, default=240, help="rows a step, over all ranks")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    pl.seed_everything(0)
    trainer = rankwise.Trainer(
        strategy=arguments.strategy,
        devices=arguments.devices,
        max_steps=2 * arguments.steps,  # Lightning counts each optimizer's step
        logger=False,
        enable_checkpointing=False,
    )
    model, data = GAN(), points_and_noise(12_000)
    trainer.fit(model, DataLoader(data, max(1, arguments.batch_size // trainer.world_size)))
    with torch.no_grad():
        generated = model.generator(data.tensors[1])
    trainer.print(f"The generated points' mean is {(generated.mean(0) - MEAN).norm():.3f} from the real one.")


if __name__ == "__main__":
    main()
