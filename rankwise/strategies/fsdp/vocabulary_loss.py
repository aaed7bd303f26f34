"""Cross-entropy on logits of which each rank has a part of the vocabulary, by torch's ``loss_parallel``."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from itertools import islice
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.distributed.tensor.parallel import loss as torch_loss

from rankwise.containers import map_tensors
from rankwise.context import TENSOR_PARALLEL
from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp.layer_plan import Styles
from rankwise.strategies.graph import nodes_behind

_NODES_NEAR_A_LOSS = 200


def joined(tensor: Tensor) -> Tensor:
    """An ordinary tensor in place of one that split layers have computed."""
    if isinstance(tensor, DTensor) and tensor.device_mesh.mesh_dim_names == (TENSOR_PARALLEL,):
        return tensor.full_tensor()
    return tensor


def backward_of(loss: Tensor) -> AbstractContextManager[object]:
    """A loss that was computed under ``loss_parallel`` needs that in backward too, which a Trainer calls elsewhere."""
    nodes: list[Any] = list(islice(nodes_behind(loss), _NODES_NEAR_A_LOSS))
    for node in nodes:
        # To read what activation checkpointing has dropped would recompute it here.
        if node.name().startswith("NllLoss") and getattr(node._raw_saved_self, "unpack_hook", None) is None:
            scores = node._saved_self
            if isinstance(scores, DTensor) and Shard(min(1, scores.dim() - 1)) in scores.placements:
                return _loss_parallel()
    return nullcontext()


def split_logits(root: nn.Module, styles: Styles) -> list[nn.Module]:
    """Have the Hugging Face language models in ``root`` keep their logits in parts. Returns those models."""
    models = [each for each in root.modules() if "_tp_plan" in vars(each) and _head_of(each) is not None]
    heads = [head for each in models if isinstance(styles.get(head := _head_of(each) or each), ColwiseParallel)]
    if not heads or len(heads) < len(models):
        raise ConfigurationError(
            "loss_parallel=True needs a Hugging Face language model whose plan splits its lm_head, a plain nn.Linear. "
            "In another model, give the output layer ColwiseParallel(use_local_output=False), and compute the loss "
            "under torch.distributed.tensor.parallel.loss_parallel()."
        )
    styles |= dict.fromkeys(heads, ColwiseParallel(use_local_output=False))
    return models


def attach(model: nn.Module) -> None:
    vars(model)["forward"] = update_wrapper(partial(_with_parallel_loss, model.forward), model.forward)


def _head_of(model: nn.Module) -> nn.Module | None:
    return dict(model.named_children()).get("lm_head")


def _with_parallel_loss(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None:  # as in generate
        return map_tensors(joined, stock(*args, **kwargs))
    with _loss_parallel():
        return map_tensors(lambda each: each if each.dim() else joined(each), stock(*args, **kwargs))


def _loss_parallel() -> AbstractContextManager[object]:
    """torch's own cannot be nested in the user's, and stays on after an error."""
    return patch.dict(DTensor._op_dispatcher._custom_op_handlers, torch_loss.customized_loss_ops)
