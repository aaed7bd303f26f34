"""Starting ranks on GPUs. Opening a real one takes seconds, so a test does all of its work in one launch."""

import pytest
import torch

import rankwise
from rankwise.strategies import DeepSpeed

# A scale that the first step does not overflow, since a reference in float32 skips no step.
GENTLE_FP16 = rankwise.Precision("16-mixed", autocast="float16", scale_loss=True, scaler_options={"init_scale": 256.0})


def engines(*names, short=()):
    """Strategy names as test parameters, each with the mark of the package that it needs."""

    def marks(name):
        package = "deepspeed" if name.startswith("deepspeed") else "fairscale" if "sharded" in name else None
        return [*([pytest.mark.engine(package)] if package else []), *([pytest.mark.short] if name in short else [])]

    return [pytest.param(name, marks=marks(name)) for name in names]


def cards():
    return min(2, torch.cuda.device_count())


def in_precision(name, precision):
    if precision != "16-mixed":
        return {"strategy": name, "precision": precision}
    if name.startswith("deepspeed"):  # it scales the loss itself
        return {"strategy": DeepSpeed(stage=int(name[-1]), initial_scale_power=8), "precision": precision}
    return {"strategy": name, "precision": GENTLE_FP16}


def on_every_rank(function, *args, devices=None, **flags):
    """Rank zero's ``function(flags, *args)``. Trainers and strategies that it makes from ``flags`` use these ranks."""
    flags = {"accelerator": "cuda", "devices": devices or cards(), "timeout": 120, **flags}
    return rankwise.connect(strategy="ddp", launcher="spawn", **flags).launch(_call, function, flags, args)


def _call(_, function, flags, args):
    return function(flags, *args)
