"""``rankwise estimate`` on unchanged scripts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.cli import main
from tests.estimation.test_auto_fit import IN_PARTS, limit_for

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


@pytest.fixture
def estimate(capfd):
    def run(*words):
        status = main(["estimate", *map(str, words), "--json"])
        return status, json.loads(capfd.readouterr().out)

    return run


@pytest.mark.parametrize("name", ["plain_loop", "gan", "contrastive"])
def test_an_example_is_traced_and_writes_nothing(estimate, name):
    status, report = estimate(EXAMPLES / f"{name}.py", "--devices", 4, "--memory", "1GiB")

    assert (status, report["devices"], report["untraced"]) == (0, 4, None), report
    assert report["strategies"]["ddp"]["gradients"] == 4 * report["trained_parameters"]
    assert all(usage["fits"] and usage["activations"] for usage in report["strategies"].values())
    assert not list(Path().iterdir())


def test_a_function_that_fabric_launches_is_traced(estimate):
    Path("script.py").write_text(
        "import lightning, torch\n"
        "def train(fabric):\n"
        "    model = torch.nn.Linear(8, 4)\n"
        "    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))\n"
        "    fabric.backward(model(torch.ones(2, 8)).mean())\n"
        "    optimizer.step()\n"
        "lightning.Fabric(devices=2).launch(train)\n"
    )

    status, report = estimate("script.py", "--memory", "1GiB")

    assert status == 0, report
    assert (report["devices"], report["strategies"]["ddp"]["gradients"]) == (2, 4 * 36)


def test_a_pretrained_model_needs_only_its_config(estimate):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    Path("config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 128} | sizes)
    )

    status, report = estimate(HERE / "pretrained_script.py", Path.cwd(), "--memory", "16GiB")

    assert status == 0, report
    layer = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672 + 2)
    assert report["parameters"] == 2 * layer + 8192 * (2 * 128 + 1)
    assert (report["accelerator"], report["devices"], report["precision"]) == ("cuda", 8, "bf16-mixed")
    assert report["strategies"]["ddp"]["fits"] is False
    assert report["strategies"]["deepspeed_stage_3"]["weights"] == pytest.approx(2 * report["parameters"] / 8, rel=1e-4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print('hello')", "ended without training"),
        ("open('absent.txt')", "FileNotFoundError"),
        ("import lightning; lightning.Fabric(devices=2).launch()", "fabric.launch(train)"),
    ],
)
def test_a_script_that_does_not_train_is_an_error(estimate, source, message):
    Path("script.py").write_text(source)

    status, report = estimate("script.py")

    assert status == 1 and message in report["error"]


@pytest.mark.optional
def test_ranks_that_rerun_the_script_follow_the_choice_of_the_first():
    Path("script.py").write_text(
        f"import sys; sys.path.insert(0, {str(HERE.parents[1])!r})\n"
        "import rankwise, torch\n"
        "from tests.estimation import problem\n"
        f"LIMIT = {limit_for(IN_PARTS)}\n"
        "strategy = rankwise.connect(strategy='auto_fit', accelerator='cpu', devices=2, memory_limit=LIMIT)\n"
        "torch.testing.assert_close(strategy.launch(problem.loop), problem.in_one_process(8), rtol=0, atol=1e-6)\n"
    )

    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120, check=False)

    assert result.returncode == 0, result.stderr
    assert result.stderr.count("auto_fit chose fsdp with activation checkpointing and micro-batches") == 1
