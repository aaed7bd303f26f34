"""Removing what DeepSpeed leaves on a model even after ``destroy()``, and which keeps it from pickling."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_ON_PARAMETERS = {
    *("all_gather", "all_gather_coalesced", "partition", "reduce_gradients_at_owner", "partition_gradients"),
    *("aligned_size", "padding_size", "partition_numel", "item", "convert_to_zero_parameters", "nvme_swapper"),
    *("is_external_param", "grad_accum", "param_idx_in_group", "grad_reduced", "_z3_optimizer", "_zero_optimizer"),
    *("_hp_mapping", "_dp_group", "_index_in_param_group", "load_hp_checkpoint_state"),
    *("get_full_hp_param", "get_full_hp_grad", "set_full_hp_param", "set_full_hp_grad"),
}
_ON_MODULES = {
    *("ds_id", "ds_recompute_parameters", "ds_grads_remaining", "ds_inflight_param_registry", "ds_model_granularity"),
    *("ds_external_parameters", "all_parameters", "_external_params", "_original_parameters"),
    *("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"),
}


def clean_parameter(parameter: Tensor) -> None:
    attributes = vars(parameter)
    for name in [name for name in attributes if name in _ON_PARAMETERS or name.startswith(("ds_", "_ds_"))]:
        del attributes[name]


def clean_module(module: nn.Module) -> None:
    from deepspeed.runtime.zero import linear, parameter_offload, partition_parameters

    for layer in module.modules():
        attributes: dict[str, Any] = vars(layer)
        if isinstance(attributes["_parameters"], parameter_offload.ZeROOrderedDict):
            attributes["_parameters"] = dict(attributes["_parameters"].items())
            for name in _ON_MODULES:
                attributes.pop(name, None)
    # Stage 3 replaces this for the whole process.
    if torch.nn.functional.linear is linear.zero3_linear_wrap:
        torch.nn.functional.linear = partition_parameters.InsertPostInitMethodToModuleSubClasses.linear_bk
