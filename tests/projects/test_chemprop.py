"""Chemistry, through the command line. After a fit it destroys the process group, and builds another Trainer."""

import itertools
import sys
from pathlib import Path

import pandas as pd
import torch
from chemprop.cli.main import main

from tests.projects.runs import assert_as_one_process, assert_as_stock, each_strategy


def chemprop(command):
    sys.argv = ["chemprop", *command.split(), "--num-workers", "0"]
    main()


def train(ranks, options=""):
    smiles = ["C" + "".join(atoms) for atoms in itertools.product(["C", "N", "O", "C(=O)"], repeat=3)][:46]
    table = pd.DataFrame({"smiles": smiles, "y": [text.count("O") - 0.3 * len(text) for text in smiles]})
    table["split"] = ["train"] * 32 + ["val"] * 7 + ["test"] * 7
    table.to_csv(data := f"molecules-{ranks.index}.csv", index=False)
    chemprop(
        f"train -i {data} -o run --target-columns y --splits-column split --pytorch-seed 0 --epochs 3 --max-lr 0.01 "
        f"--message-hidden-dim 9 --ffn-hidden-dim 7 --batch-size {8 // ranks.count} {options}"
    )
    ranks.wait()
    chemprop(f"predict -i {data} --model-path run/model_0/best.pt -o predicted-{ranks.index}.csv --batch-size 16")
    checkpoint = torch.load(next(Path("run").rglob("best-*.ckpt")), weights_only=False)
    return {
        "weights": checkpoint["state_dict"],
        "validation": [state.get("best_model_score", 0) for state in checkpoint["callbacks"].values()],
        "test": pd.read_csv("run/model_0/test_predictions.csv")["y"].tolist(),
        "predictions": pd.read_csv(f"predicted-{ranks.index}.csv")["y"].tolist(),
    }


def train_with_dropout(ranks):
    return train(ranks, "--dropout 0.1")


def test_one_device():
    assert_as_stock(train_with_dropout)


@each_strategy
def test_two_ranks(strategy):
    assert_as_one_process(train, strategy)
