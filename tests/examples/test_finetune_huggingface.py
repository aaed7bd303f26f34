"""distilgpt2, fine-tuned under ZeRO-3 and then loaded by plain transformers. Downloads the model (350 MB) once."""

import sys
from pathlib import Path

import pytest
import torch

from tests.processes import ROOT, run

NAME = "distilbert/distilgpt2"
SENTENCE = "The violet heron files its taxes in Reykjavik. "


@pytest.mark.timeout(900)
def test_the_fine_tuned_model_loads_in_transformers_and_has_learnt_the_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original = AutoModelForCausalLM.from_pretrained(NAME)
    Path("text.txt").write_text(SENTENCE * 20)
    script = ROOT / "examples" / "finetune_huggingface.py"

    output = run(sys.executable, script, "--text", "text.txt", "--steps", 2, "--context", 16, timeout=600).stdout

    tuned, problems = AutoModelForCausalLM.from_pretrained("runs/finetuned", output_loading_info=True)
    tokens = AutoTokenizer.from_pretrained("runs/finetuned")(SENTENCE, return_tensors="pt").input_ids
    assert "deepspeed_stage_3" in output
    assert not any(problems.values())
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    with torch.no_grad():
        assert tuned(tokens, labels=tokens).loss < original(tokens, labels=tokens).loss - 0.5
        for after, before in zip(tuned.parameters(), original.parameters(), strict=True):
            assert 0 < (after - before).abs().max() < 1e-3  # two Adam steps of 1e-4 from the pretrained weights
