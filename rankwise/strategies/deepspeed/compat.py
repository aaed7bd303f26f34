"""The private names that we use, and what DeepSpeed leaves on a model after ``destroy()``, which breaks pickling."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rankwise.diagnostics.borrowed import TESTED_TORCH, Borrowed

_ZERO = "deepspeed.runtime.zero"
BORROWED = Borrowed(
    "deepspeed",
    ("0.20.3", "0.20"),
    {
        "deepspeed:DeepSpeedEngine": """_forward_prologue _forward_epilogue _backward_prologue _backward_epilogue
            _running_engine_backward""",
        "deepspeed.comm.torch": "_needs_cpu_staging",
        "deepspeed.comm.comm": "cdb",
        "deepspeed.comm.torch:TorchBackend": "all_gather_function reduce_scatter_function",
        "deepspeed.ops": "__compatible_ops__",
        "deepspeed.utils.groups": "_WORLD_GROUP _ZERO_PARAM_INTRA_PARALLEL_GROUP _ALL_TO_ALL_GROUP",
        "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler": "cur_scale cur_iter last_overflow_iter",
        f"{_ZERO}.stage_1_and_2:DeepSpeedZeroOptimizer": """single_partition_of_fp32_groups partition_size
            round_robin_bit16_groups round_robin_bit16_offsets parallel_partitioned_bit16_groups averaged_gradients
            reduce_ipg_grads all_grad_tensors setup_buckets reset_cpu_buffers finalize_gradient_accumulation_boundary
            clear_backward_seen_flag _wait_for_offload_copies _release_preflattened_grad_buffers
            _offload_accumulated_param_ids _offload_partition_only_param_ids _offload_unpublished_param_ids""",
        f"{_ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3": """fp32_partitioned_groups_flat fp16_groups grad_position
            parameter_offload finalize_gradient_accumulation_boundary _swappable_optimizer_subgroup
            _optimizer_states_and_gradient_swap_in _writeback_swap_state _fill_missing_grad_partitions
            __param_id_to_grad_partition fp16_partitioned_groups_flat
            _DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads""",
        f"{_ZERO}.partition_parameters:Init": """_post_init_method _convert_to_zero_parameters linear_bk
            _enable_mem_efficient_linear ds_id ds_shape ds_status ds_tensor ds_numel ds_persist
            _external_params is_external_param ds_active_sub_modules all_gather_coalesced final_location""",
        f"{_ZERO}.parameter_offload": "ZeROOrderedDict _parent_module",
        f"{_ZERO}.parameter_offload:DeepSpeedZeRoOffload": """pre_sub_module_forward_function persistent_parameters
            pre_sub_module_backward_function applied_pre_backward_ref_cnt ds_z3_leaf_module""",
        f"{_ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator": """reset_step release_sub_module
            _invalidate_trace _clean_inflight_param_registry""",
        f"{_ZERO}.linear": "zero3_linear_wrap",
        f"{_ZERO}.utils": "os",
    },
)
FROM_TORCH = Borrowed(
    "torch",
    TESTED_TORCH,
    {
        "torch._C": "DisableTorchFunctionSubclass _current_graph_task_id",
        "torch._C:_autograd": "_get_current_graph_task_keep_graph",
        "torch.optim:Optimizer": "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
        "torch:Tensor": "_version",
        "torch.nn:Module": """_parameters _forward_pre_hooks _forward_hooks _backward_hooks _state_dict_hooks
            _load_state_dict_pre_hooks""",
        "torch.utils._device": "_device_constructors",
        "torch._dynamo.eval_frame": "skip_code",
        "torch.ops:mkldnn": "_is_mkldnn_fp16_supported",
    },
)
_ON_PARAMETERS = {
    *("all_gather", "all_gather_coalesced", "partition", "reduce_gradients_at_owner", "partition_gradients"),
    *("aligned_size", "padding_size", "partition_numel", "item", "convert_to_zero_parameters", "nvme_swapper"),
    *("is_external_param", "grad_accum", "param_idx_in_group", "grad_reduced", "_z3_optimizer", "_zero_optimizer"),
    *("_hp_mapping", "_dp_group", "_index_in_param_group", "load_hp_checkpoint_state"),
    *("get_full_hp_param", "get_full_hp_grad", "set_full_hp_param", "set_full_hp_grad"),
}
ON_MODULES = {
    *("ds_id", "ds_recompute_parameters", "ds_grads_remaining", "ds_inflight_param_registry", "ds_model_granularity"),
    *("ds_external_parameters", "all_parameters", "_external_params", "_original_parameters"),
    *("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"),
}


def users_attributes(parameter: Tensor) -> dict[str, Any]:
    named = vars(parameter).items()
    return {name: value for name, value in named if not (name in _ON_PARAMETERS or name.startswith(("ds_", "_ds_")))}


def clean_parameter(parameter: Tensor) -> None:
    for name in vars(parameter).keys() - users_attributes(parameter):
        del vars(parameter)[name]


def replace_linear() -> None:
    from deepspeed.runtime.zero import linear

    torch.nn.functional.linear = linear.zero3_linear_wrap


def restore_linear() -> None:
    """Stage 3 replaces ``linear`` for the whole process."""
    from deepspeed.runtime.zero import linear, partition_parameters

    if torch.nn.functional.linear is linear.zero3_linear_wrap:
        torch.nn.functional.linear = partition_parameters.InsertPostInitMethodToModuleSubClasses.linear_bk
