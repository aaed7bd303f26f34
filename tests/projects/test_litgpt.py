"""Language models, on Fabric: LitGPT's own commands, as a user runs them, with ``register()`` as the only change."""

import json
import sys
from pathlib import Path

import pytest
import torch
from litgpt import GPT, Config
from litgpt.utils import save_config
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.processes import run, write_script

MODEL = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 16, "vocab_size": 37, "padding_multiple": 1}
COMMON = "--precision 32-true --logger_name csv --train.global_batch_size 8 --train.lr_warmup_steps 1 --eval.interval 2"
# SGD, since Adam would hide a wrong scale of the gradients.
OPTIMIZER = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.3, "momentum": 0.9}}
PROGRAM = """
    import os
    import torch
    from litgpt.__main__ import main
    from litgpt.data import DataModule

    class Tokens(DataModule):
        def connect(self, tokenizer=None, batch_size=1, max_seq_length=None):
            self.rows = torch.randint(37, (32, max_seq_length + 1), generator=torch.Generator().manual_seed(0))
            self.batch_size = batch_size

        def train_dataloader(self):
            order = torch.Generator().manual_seed(1)
            return torch.utils.data.DataLoader(self.rows, self.batch_size, shuffle=True, generator=order)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(self.rows[:8], self.batch_size)

    torch.compiler.set_stance(force_backend="eager")  # pretrain compiles the model, and building kernels takes minutes
    if os.environ["LAYER"] == "rankwise":
        import rankwise.lightning

        rankwise.lightning.register(timeout=120)
    main()
"""


def litgpt(command, out, *, devices=1, layer="rankwise"):
    """On several devices, LitGPT chooses Fabric's FSDPStrategy by itself."""
    words = f"{command} {COMMON} --out_dir {out} --devices {devices} --train.micro_batch_size {4 // devices}"
    program = (sys.executable, write_script(PROGRAM), *words.split(), "--optimizer", json.dumps(OPTIMIZER))
    output = run(*program, env={"LAYER": layer}, timeout=300).stdout
    assert ("strategy   FSDP" in output, "rankwise: " in output) == (devices > 1, layer == "rankwise"), output
    return torch.load(f"{out}/final/lit_model.pth", weights_only=False)["model"]


def assert_as_one_stock_process(command):
    stock = litgpt(command, "stock", layer="stock")
    torch.testing.assert_close(litgpt(command, "one"), stock, rtol=0, atol=0)
    torch.testing.assert_close(litgpt(command, "two", devices=2), stock, rtol=0, atol=1e-5)
    return stock


def test_pretraining_and_resuming_on_fewer_devices():
    command = (
        f"pretrain tiny --model_config {json.dumps(MODEL, separators=(',', ':'))} --data __main__.Tokens "
        "--train.max_tokens 768 --train.save_interval 3 --train.max_norm 0.5"
    )
    stock = assert_as_one_stock_process(command)
    halfway = Path("two/step-00000003/lit_model.pth")

    assert not torch.allclose(torch.load(halfway)["model"]["lm_head.weight"], stock["lm_head.weight"], atol=1e-3)
    torch.testing.assert_close(litgpt(f"{command} --resume {halfway}", "resumed"), stock, rtol=0, atol=1e-5)


@pytest.fixture
def pretrained():
    """A checkpoint folder, and instructions of equal length, since LitGPT weighs its batches alike."""
    (folder := Path("checkpoints/tiny")).mkdir(parents=True)
    torch.manual_seed(0)
    model = GPT(Config(**MODEL))
    torch.save(model.state_dict(), folder / "lit_model.pth")
    save_config(model.config, folder)
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(37)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "w1", "tokenizer_class": "Words"}))
    words = [[f"w{index} " for index in row] for row in torch.randint(2, 37, (40, 8)).tolist()]
    Path("data.json").write_text(json.dumps([{"instruction": "".join(w[:4]), "output": "".join(w[4:])} for w in words]))
    return model.state_dict()


def test_fine_tuning(pretrained):
    tuned = assert_as_one_stock_process(
        "finetune_full checkpoints/tiny --data JSON --data.json_path data.json --data.val_split_fraction 0.2 "
        "--data.prompt_style phi-1 --data.num_workers 0 --train.epochs 2 --eval.max_new_tokens 3"
    )

    assert not torch.allclose(tuned["lm_head.weight"], pretrained["lm_head.weight"], atol=1e-3)
