"""The keys that a config may have. DeepSpeed ignores unknown ones in many blocks, so a typo would do nothing."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from rankwise.errors import ConfigurationError, suggest
from rankwise.strategies.deepspeed.settings import Settings, lookup

if TYPE_CHECKING:
    from deepspeed.runtime.config_utils import DeepSpeedConfigModel

# The blocks that DeepSpeed reads key by key.
_KEYS = {
    "": """
        activation_checkpointing aio autotuning bf16 checkpoint comet comms_logger communication_data_type compile
        csv_monitor data_efficiency data_parallel_size data_types dataloader_drop_last datastates_ckpt
        deterministic_mode disable_allgather disable_python_gc dump_state expert_parallel flops_profiler fp16
        gradient_accumulation_steps gradient_allreduce_op gradient_clipping gradient_predivide_factor hybrid_engine
        log_level managed_gradient_accumulation memory_breakdown optimizer pipeline prescale_gradients scheduler
        seq_parallel_communication_data_type sequence_parallel_size steps_per_print tensor_parallel tensorboard timers
        torch_autocast train_batch_size train_micro_batch_size_per_gpu use_data_before_expert_parallelism
        vocabulary_size wall_clock_breakdown wandb weight_quantization zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer zero_optimization""",
    "optimizer": "type params legacy_fusion",
    "scheduler": "type params",
    "activation_checkpointing": """partition_activations cpu_checkpointing contiguous_memory_optimization
        number_checkpoints synchronize_checkpoint_boundary profile""",
    "torch_autocast": "enabled dtype lower_precision_safe_modules",
    "data_types": "grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules",
    # thread_count is what Lightning writes, and DeepSpeed once read.
    "aio": "block_size queue_depth intra_op_parallelism single_submit overlap_events use_gds thread_count",
    "flops_profiler": "enabled recompute_fwd_factor profile_step module_depth top_modules detailed output_file",
    "timers": "throughput",
    "checkpoint": "tag_validation load_universal use_node_local_storage parallel_write checkpoint_serialization writer",
    "checkpoint.parallel_write": "pipeline_stage",
    "checkpoint.writer": "type io_buffer_size io_buffer_double io_multiplier show_statistics data_parallel decoupled",
    "data_efficiency": "enabled seed data_sampling data_routing",
    "autotuning": """enabled fast results_dir exps_dir overwrite start_profile_step end_profile_step metric metric_path
        tuner_type tuner_early_stopping tuner_num_trials arg_mappings max_train_batch_size min_train_batch_size
        max_train_micro_batch_size_per_gpu min_train_micro_batch_size_per_gpu num_tuning_micro_batch_sizes mp_size
        model_info model_info_path""",
}
# The blocks that it parses with a pydantic model, which never sees a key whose value is "auto" or null.
_MODELS = {
    "zero_optimization": "runtime.zero.config:DeepSpeedZeroConfig",
    "fp16": "runtime.precision_config:DeepSpeedFP16Config",
    "bf16": "runtime.precision_config:DeepSpeedBF16Config",
    "tensorboard": "monitor.config:TensorBoardConfig",
    "wandb": "monitor.config:WandbConfig",
    "csv_monitor": "monitor.config:CSVConfig",
    "comet": "monitor.config:CometConfig",
    "comms_logger": "comm.config:CommsLoggerConfig",
    "timers.throughput": "utils.config:DeepSpeedThroughputTimerConfig",
    "compile": "compile.config:CompileConfig",
    "hybrid_engine": "runtime.config:HybridEngineConfig",
    "tensor_parallel": "runtime.tensor_parallel.config:TPTrainingConfig",
}
_COMMENTS = ("_", "$", "/", "#")


def check_plain_blocks(settings: Settings) -> None:
    """Does not import DeepSpeed."""
    for path, keys in _KEYS.items():
        check_block(settings, path, keys.split())


def check_modelled_blocks(settings: Settings) -> None:
    for path, place in _MODELS.items():
        module, _, name = place.partition(":")
        _check_model(settings, path, getattr(import_module(f"deepspeed.{module}"), name))


def _check_model(settings: Settings, path: str, model: type[DeepSpeedConfigModel]) -> None:
    fields = {key: field for name, field in model.model_fields.items() for key in (name, field.alias) if key}
    check_block(settings, path, fields, comments=())  # DeepSpeed takes no comments here
    for key in _block(settings, path):
        for kind in (fields[key].annotation, *get_args(fields[key].annotation)):
            if hasattr(kind, "model_fields"):
                _check_model(settings, f"{path}.{key}", kind)


def check_arguments(settings: Settings, path: str, kind: type, others: Collection[str] = ()) -> None:
    """For the block that holds the arguments of an optimizer or a scheduler, after the first."""
    check_block(settings, path, [*list(inspect.signature(kind).parameters)[1:], *others], comments=())


def check_block(settings: Settings, path: str, known: Collection[str], comments: tuple[str, ...] = _COMMENTS) -> None:
    for key in _block(settings, path):
        if key not in known and not key.startswith(comments):
            where = f" in {path}" if path else ""
            raise ConfigurationError(f"{settings.source} has the unknown key {key!r}{where}. {suggest(key, known)}")


def _block(settings: Settings, path: str) -> Mapping[str, Any]:
    block = lookup(settings.config, path) if path else settings.config
    return block if isinstance(block, dict) else {}
