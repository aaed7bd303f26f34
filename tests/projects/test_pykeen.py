"""Knowledge graphs. Models read whole embedding tables, and most assign to their ``.data`` in every step."""

import numpy as np
import pytest
import torch
from pykeen.contrib.lightning import LCWALitModule, lit_pipeline
from pykeen.datasets import EagerDataset
from pykeen.triples import CoreTriplesFactory
from pytorch_lightning.callbacks import ModelCheckpoint

import rankwise
from tests.flags import SILENT
from tests.projects.runs import assert_as_one_process, assert_as_stock, each_strategy, on_two_ranks

ENTITIES, RELATIONS = 13, 3


def complete(ranks, **options):
    random = np.random.default_rng(0)
    pairs = random.permutation([(head, relation) for head in range(ENTITIES) for relation in range(RELATIONS)])
    triples = torch.tensor(np.column_stack([pairs, random.integers(ENTITIES, size=len(pairs))]))
    training, held_out = (CoreTriplesFactory.create(part, ENTITIES, RELATIONS) for part in triples.split(32))
    settings = {
        "dataset": EagerDataset(training, held_out, held_out),
        "model": "distmult",
        "model_kwargs": {"embedding_dim": 5, "loss": "crossentropy", "regularizer": None, "random_seed": 1, **options},
        "optimizer": "sgd",
        "learning_rate": 0.5,
        "batch_size": 8 // ranks.count,
    }
    saver = ModelCheckpoint(monitor="val_loss")
    lit_pipeline("lcwa", settings, {"max_epochs": 3, "callbacks": [saver], **SILENT})
    reloaded = LCWALitModule.load_from_checkpoint(saver.best_model_path, **settings)
    return {
        "weights": reloaded.state_dict(),
        "validation": saver.best_model_score,
        "predictions": reloaded(triples[:, :2]).detach(),
    }


def complete_unconstrained(ranks):
    return complete(ranks, entity_constrainer=None)


def test_one_device():
    assert_as_stock(complete)


@each_strategy
def test_two_ranks(strategy):
    assert_as_one_process(complete if strategy == "ddp" else complete_unconstrained, strategy)


def test_fsdp_refuses_a_constraint_that_would_have_no_effect():
    with pytest.raises(rankwise.ConfigurationError, match=r"weight\.data = \.\.\. would have no effect"):
        on_two_ranks(complete, "fsdp")
