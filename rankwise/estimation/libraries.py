"""What torch and transformers must do differently while the weights are fake.

These patches are process-wide for the length of a trace. A torch function mode would not do: it is off while backward
recomputes a block, and inside functions such as ``multi_head_attention_forward``.
"""

from __future__ import annotations

import copy
import inspect
import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional
from torch.nn.modules.module import register_module_parameter_registration_hook

from rankwise.errors import ConfigurationError
from rankwise.estimation.compat import BORROWED
from rankwise.estimation.weightless import Weightless
from rankwise.lightning.import_hook import when_imported
from rankwise.verify.patching import Call


@contextmanager
def without_weights() -> Iterator[Weightless]:
    BORROWED.require()
    mode = Weightless()
    mkldnn: Any = torch.backends.mkldnn

    def drop(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return mode.parameter_for(parameter) if type(parameter) is nn.Parameter and not parameter.is_meta else None

    def replace_from_pretrained(module: ModuleType) -> None:
        replace(module.PreTrainedModel, "from_pretrained", classmethod(partial(_from_config, mode)))

    def replace(owner: object, name: str, value: object) -> None:
        stack.enter_context(patch.object(owner, name, value))

    with ExitStack() as stack:
        for name, method in _tensor_methods(mode).items():
            replace(FakeTensor, name, method)
        replace(logging.getLogger(FakeTensor.__module__), "disabled", True)  # it logs each error that it raises
        replace(torch, "isfinite", partial(_is_finite, torch.isfinite))
        replace(torch, "load", partial(_load_mapped, torch.load))
        replace(functional, "dropout", partial(_dropout, mode, functional.dropout))
        attention = functional.scaled_dot_product_attention
        replace(functional, "scaled_dot_product_attention", partial(_attention, mode, attention))
        stack.enter_context(when_imported("transformers.modeling_utils", replace_from_pretrained))
        stack.enter_context(register_module_parameter_registration_hook(drop))  # type: ignore[arg-type]
        stack.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
        mkldnn.enabled = False  # its fake LSTM keeps nothing for backward
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mode)
        yield mode


def _tensor_methods(mode: Weightless) -> dict[str, object]:
    data: Any = Tensor.data

    def copied(tensor: Tensor, memo: object) -> Tensor:
        twin = mode.like(tensor).requires_grad_(tensor.requires_grad)
        return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin

    def set_data(tensor: Tensor, value: Tensor) -> None:
        data.__set__(tensor, value if isinstance(value, FakeTensor) else mode.like(value))

    return {
        "__deepcopy__": copied,
        "__format__": lambda tensor, spec: format(mode.read(tensor), spec),
        "data": property(data.__get__, set_data),
        "isfinite": lambda tensor: torch.isfinite(tensor),  # noqa: PLW0108
        "numpy": lambda tensor, **_: mode.read(tensor).numpy(),
        "tolist": lambda tensor: mode.read(tensor).tolist(),
    }


def _is_finite(stock: Call, tensor: Tensor) -> Any:
    return torch.tensor(True).expand(tensor.shape) if isinstance(tensor, FakeTensor) else stock(tensor)


def _load_mapped(stock: Call, f: object, *args: Any, **kwargs: Any) -> Any:
    """Copying into a fake parameter touches none of a mapped file's pages."""
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    if isinstance(path, str | os.PathLike) and zipfile.is_zipfile(path):
        return stock(path, **kwargs | {"mmap": True, "map_location": "cpu"})
    return stock(f, *args, **kwargs)


def _dropout(
    mode: Weightless, stock: Call, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """A GPU keeps a mask of booleans, and the CPU one of floats."""
    if mode.for_gpu and training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return stock(input, p, training, inplace)


def _attention(mode: Weightless, stock: Call, *args: Any, **kwargs: Any) -> Any:
    """A GPU's fused kernels apply dropout. The CPU's cannot, and keeps all the scores instead."""
    if not mode.for_gpu:
        return stock(*args, **kwargs)
    return stock(*args[:4], 0.0, *args[5:], **kwargs) if args[4:] else stock(*args, **kwargs | {"dropout_p": 0.0})


def _from_config(mode: Weightless, kind: Any, pretrained_model_name_or_path: object, *args: Any, **kwargs: Any) -> Any:
    """``from_pretrained``, which reads the model's config and nothing else."""
    name, config = pretrained_model_name_or_path, kwargs.pop("config", None)
    dtypes = [kwargs.pop(key, None) for key in ("dtype", "torch_dtype")]
    attention, quantisation = kwargs.pop("attn_implementation", None), kwargs.pop("quantization_config", None)
    wants_report = kwargs.pop("output_loading_info", False)
    if config is None or isinstance(config, str | os.PathLike):
        config, kwargs = kind.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
    config = copy.deepcopy(config)
    config.name_or_path = name
    if quantisation or getattr(config, "quantization_config", None) or kwargs.get("gguf_file"):
        raise ConfigurationError(f"{name} is loaded with quantised weights, which cannot be traced.")
    if (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        mode.note("The adapter that from_pretrained would add is left out.")
    stored = getattr(config, "dtype", None)
    if not (dtype := next((each for each in dtypes if each not in (None, "auto")), stored)):
        mode.note(f"The config of {name} names no dtype, so its weights were taken to be {torch.get_default_dtype()}.")
    attention = attention or getattr(config, "_attn_implementation", None)
    # FlashAttention needs a GPU, and keeps what torch's fused kernel keeps.
    settings = {"dtype": dtype, "attn_implementation": "sdpa" if "flash" in str(attention) else attention}
    own = list(inspect.signature(kind.__init__).parameters)[2:]
    arguments = dict(zip(own, args, strict=False)) | {key: value for key, value in kwargs.items() if key in own}
    model = kind._from_config(config, **settings, **arguments).eval()
    report: dict[str, list[str]] = {key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")}
    return (model, report) if wants_report else model
