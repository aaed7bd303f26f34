"""Imported by the fork server: what DeepSpeed would otherwise spend seconds on in every rank of every test."""

import deepspeed.module_inject.auto_ep_layer
import deepspeed.ops.op_builder.builder
import deepspeed.runtime.superoffload.superoffload_stage3
import deepspeed.runtime.zero.muon.muon_optimizer

deepspeed.ops.op_builder.builder._cpu_info()
deepspeed.ops.__compatible_ops__.keys()  # probes for libraries
