"""Single-cell genomics. The Trainer is a subclass, and SCANVI's loader zips two others and raises past its length."""

from unittest.mock import patch

import anndata
import numpy as np
import pytest
import scvi
from torch.distributions import Normal

from tests.projects.runs import assert_as_one_process, assert_as_stock

# The encoder of library sizes is never used, so scvi-tools needs this name on stock Lightning too.
DDP = "ddp_find_unused_parameters_true"
each_strategy = pytest.mark.parametrize("strategy", [DDP, "fsdp"])


def cells():
    random = np.random.default_rng(0)
    kinds = np.arange(64) % 3
    data = anndata.AnnData(random.poisson(random.gamma(2, 2, (3, 11))[kinds]).astype(np.float32))
    data.obs["kind"] = np.where(np.arange(64) % 2, kinds.astype(str), "unknown")
    data.obs["site"] = (np.arange(64) // 40).astype(str)
    return data


def train(ranks, kind, validation_cells, **options):
    scvi.settings.seed = 0
    data = cells()
    labels = {"labels_key": "kind", "unlabeled_category": "unknown"} if kind is scvi.model.SCANVI else {}
    kind.setup_anndata(data, batch_key="site", **labels)
    model = kind(data, n_hidden=9, n_latent=3, **options)
    model.train(
        max_epochs=2,
        batch_size=16 // ranks.count,
        check_val_every_n_epoch=1,
        datasplitter_kwargs={"external_indexing": np.split(np.arange(64), [32, 32 + validation_cells])},
        plan_kwargs={"lr": 0.01},
        enable_progress_bar=False,
    )
    model.save(f"saved-{ranks.index}")
    reloaded = kind.load(f"saved-{ranks.index}", data)
    return {
        "weights": reloaded.module.state_dict(),
        "validation": model.trainer.callback_metrics["elbo_validation"],
        "latent": reloaded.get_latent_representation(),
        "labels": reloaded.predict(soft=True).to_numpy() if labels else 0,
    }


def scvi_model(ranks, **options):
    return train(ranks, scvi.model.SCVI, 21, **options)


def scanvi_model(ranks, **options):
    return train(ranks, scvi.model.SCANVI, 24, **options)


def fixed_noise():
    """Two ranks cannot draw the numbers that one process draws for their rows."""
    return patch.object(Normal, "rsample", lambda normal: normal.loc + 0.5 * normal.scale)


def scvi_without_noise(ranks):
    with fixed_noise():
        return scvi_model(ranks, dropout_rate=0.0)


def scanvi_without_noise(ranks):
    with fixed_noise():
        return scanvi_model(ranks, dropout_rate=0.0)


def scanvi_unsplit(ranks):
    return scanvi_without_noise(ranks._replace(count=1))


@pytest.mark.parametrize("job", [scvi_model, scanvi_model])
def test_one_device(job):
    assert_as_stock(job)


@each_strategy
def test_scvi_on_two_ranks(strategy):
    assert_as_one_process(scvi_without_noise, strategy, 1e-4, sync_batchnorm=True)


@each_strategy
def test_scanvi_on_two_ranks(strategy):
    assert_as_one_process(scanvi_without_noise, strategy, 1e-4, sync_batchnorm=True, shard_streams=True)


def test_without_shard_streams_each_rank_trains_scanvi_on_all_cells():
    assert_as_one_process(scanvi_unsplit, DDP, 1e-4)
