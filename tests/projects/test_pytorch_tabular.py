"""Tables. It seeds before it builds the model, fails on one-row batches, and loads the best weights on rank 0 alone."""

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

from tests.projects.runs import assert_as_one_process, assert_as_stock, each_strategy


def classify(ranks, dropout=0.0):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(55, 2)), columns=["a", "b"])
    table["colour"] = [("red", "green", "blue")[row % 3] for row in range(len(table))]
    table["label"] = np.digitize(table.a + table.b, [-0.5, 0.5])
    training, held_out = table[:32], table[32:]
    model = TabularModel(
        data_config=DataConfig(target=["label"], continuous_cols=["a", "b"], categorical_cols=["colour"]),
        model_config=CategoryEmbeddingModelConfig(
            task="classification", layers="9-7", learning_rate=0.2, dropout=dropout, embedding_dropout=dropout
        ),
        optimizer_config=OptimizerConfig(optimizer="SGD"),
        # So that the best checkpoint is not the last, which is all that the other rank has after the fit.
        trainer_config=TrainerConfig(
            batch_size=8 // ranks.count, max_epochs=3, checkpoints_mode="max", progress_bar="none"
        ),
    )
    model.fit(training, held_out)
    (scores,) = model.evaluate(held_out, verbose=False)
    model.save_model(f"saved-{ranks.index}")
    ranks.wait()
    reloaded = TabularModel.load_model("saved-0")  # only rank zero writes the weights
    return {
        "weights": reloaded.model.state_dict(),
        "validation": model.trainer.checkpoint_callback.best_model_score,
        "test": scores,
        "predictions": reloaded.predict(held_out).to_numpy(),
    }


def classify_with_dropout(ranks):
    return classify(ranks, dropout=0.1)


def test_one_device():
    assert_as_stock(classify_with_dropout)


@each_strategy
def test_two_ranks(strategy):
    assert_as_one_process(classify, strategy, sync_batchnorm=True)
