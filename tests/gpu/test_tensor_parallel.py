"""Split layers, sequences and logits on two GPUs, beside one process on the CPU."""

import pytest
import torch

import rankwise
from rankwise.strategies import FSDP
from tests.strategies.mesh.support import SPLIT_LOGITS, TOKENS, Transformer, adam, alone, one_epoch

pytestmark = [pytest.mark.gpu, pytest.mark.cards(2)]


def train(strategy):
    model, optimizer = strategy.setup(lambda: Transformer(strategy.rank), adam)
    one_epoch(strategy, model, optimizer)
    dropping, _ = strategy.setup(lambda: Transformer(strategy.rank, dropout=0.5))
    logits = strategy.all_gather(dropping(TOKENS.to(strategy.device)).full_tensor())
    return model.state_dict(), model.embed.weight.device == strategy.device, torch.equal(*logits)


def test_a_mesh_of_two_gpus_trains_as_one_process_does():
    strategy = FSDP(tensor_parallel=2, plan=SPLIT_LOGITS, sequence_parallel=True)
    job = rankwise.connect(strategy=strategy, accelerator="cuda", devices=2, launcher="spawn", timeout=120)

    weights, is_on_its_gpu, dropout_agrees = job.launch(train)

    torch.testing.assert_close(weights, alone(2)[0].state_dict(), atol=1e-4, rtol=1e-3)
    assert is_on_its_gpu
    assert dropout_agrees
