"""Recommendation. It copies its Trainer, draws the weights in ``on_train_start``, and reloads by an empty fit."""

import numpy as np
import pandas as pd
import pytorch_lightning
from rectools.dataset import Dataset
from rectools.models import SASRecModel

from tests.projects.runs import assert_as_one_process, assert_as_stock, each_strategy

USERS, VISITS = 16, 8


def last_visits(interactions):
    return (interactions["datetime"] == interactions["datetime"].max()).to_numpy()


def recommend(ranks, dropout=0.0):
    pytorch_lightning.seed_everything(0)
    # Sessions are equally long, because the loss is a mean over their items and the library gives no mean_over.
    items = np.concatenate([np.random.permutation(13)[:VISITS] for _ in range(USERS)])
    days = pd.to_datetime(np.tile(np.arange(VISITS), USERS), unit="D")
    users = np.repeat(np.arange(USERS), VISITS)
    dataset = Dataset.construct(pd.DataFrame({"user_id": users, "item_id": items, "weight": 1.0, "datetime": days}))
    model = SASRecModel(
        n_blocks=2,
        n_heads=1,
        n_factors=6,
        session_max_len=5,
        dropout_rate=dropout,
        epochs=2,
        lr=0.01,
        batch_size=8 // ranks.count,
        get_val_mask_func=last_visits,
    ).fit(dataset)
    model.fit_trainer.save_checkpoint("saved.ckpt")
    reloaded = SASRecModel.load_from_checkpoint("saved.ckpt")
    ranking = reloaded.recommend(np.arange(USERS), dataset, k=3, filter_viewed=False)
    # A key's bias has no effect, so its gradient is only rounding, which Adam makes as large as any other.
    weights = {name: each for name, each in reloaded.torch_model.state_dict().items() if "in_proj_bias" not in name}
    return {
        "weights": weights,
        # It is logged without sync_dist, and nothing monitors it.
        "validation": sum(ranks.gather(model.fit_trainer.callback_metrics["val_loss"])) / ranks.count,
        "items": ranking["item_id"].to_numpy(),
        "scores": ranking["score"].to_numpy(),
    }


def recommend_with_dropout(ranks):
    return recommend(ranks, dropout=0.2)


def test_one_device():
    assert_as_stock(recommend_with_dropout)


@each_strategy
def test_two_ranks(strategy):
    assert_as_one_process(recommend, strategy, 1e-4)
