"""Running the demo as a user does, and interrupting it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.processes import ROOT, environment, run

SCRIPT = ROOT / "examples" / "language_model.py"


def validation_losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +validation loss ([\d.]+)", output)}


def interrupted(arguments, *, after_step, number):
    """The output of a run whose processes all get a signal once it has reported a validation at that step or later."""
    command, output = [sys.executable, SCRIPT, *arguments], ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment(PYTHONUNBUFFERED="1"), start_new_session=True, **pipes) as process:
        try:
            for line in process.stdout:
                output += line
                if max(validation_losses(line), default=-1) >= after_step:
                    os.killpg(process.pid, number)
                    break
            output += process.stdout.read()
            assert process.wait() in (-number, 128 + number), output
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return output


def pretrained_model():
    """The flags for RANKWISE_TEST_PRETRAINED or, since distilgpt2 takes minutes, for a narrow model of its kind."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if name := os.environ.get("RANKWISE_TEST_PRETRAINED"):
        return ["--pretrained", name]
    config = AutoConfig.from_pretrained("distilbert/distilgpt2", n_embd=12, n_head=2, n_layer=2)
    AutoModelForCausalLM.from_config(config).save_pretrained("narrow gpt2")
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("narrow gpt2")
    return ["--pretrained", "narrow gpt2", "--learning-rate", "0.02"]


def fine_tune_under_three_engines(*flags):
    """Start under ddp and be preempted, go on under fsdp and be killed, and finish under ZeRO-3."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    flags = [*pretrained_model(), "--steps", "5", "--batch-size", "2", *flags]

    def under(strategy):
        return [*flags, "--strategy", strategy]

    first = interrupted(under("ddp"), after_step=1, number=signal.SIGTERM)
    second = interrupted(under("fsdp"), after_step=4, number=signal.SIGKILL)
    last = run(sys.executable, SCRIPT, *under("deepspeed_stage_3"), timeout=600).stdout

    losses = [validation_losses(output) for output in (first, second, last)]
    assert re.search(r"Resuming from \S*preempted-", second)
    assert re.search(r"Resuming from \S*step=[34]", last)
    assert min(losses[1]) >= 1 and min(losses[2]) >= 3
    assert losses[0][0] > losses[0][1] > losses[1][4] > losses[2][5]
    (folder,) = re.findall(r"for transformers: (.*)", last)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The for statement is used to", return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=2, no_repeat_ngram_size=3)
    assert f"sample: {tokenizer.decode(tokens[0])}" in last
    assert not list(Path("runs").rglob("unfinished-*"))
    return first + second + last
