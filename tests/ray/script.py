"""A script that knows nothing of its cluster: ``script.py --folder FOLDER [--pause_at STEP] [--num_nodes N]``."""

import argparse
from pathlib import Path

import torch

from tests.ray import task

parser = argparse.ArgumentParser()
parser.add_argument("--folder", type=Path)
parser.add_argument("--pause_at", type=int)
parser.add_argument("--num_nodes", type=int, default=1)
options = parser.parse_args()

trainer = task.trainer(num_nodes=options.num_nodes, **task.saving_every(3, options.folder))
trainer.fit(module := task.Task(options.folder, options.pause_at))
if trainer.is_global_zero:
    torch.save((trainer.strategy.plan.cluster, module.net.state_dict()), options.folder / "result.pt")
