// Every operation on "cuda" tensors: the CPU's kernel, under CUDA's rules about mixing devices and waiting.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace stand_in {
using at::Tensor;
using c10::DispatchKey;

enum class SyncDebugMode { kSilent, kWarn, kError };
std::atomic<SyncDebugMode> sync_debug_mode;

// Called where CUDA would make the host wait. The words are torch's own.
void host_waits(std::string cause) {
  TORCH_CHECK(sync_debug_mode != SyncDebugMode::kError, "called a synchronizing CUDA operation (", cause, ")");
  if (sync_debug_mode == SyncDebugMode::kWarn) TORCH_WARN("called a synchronizing CUDA operation (", cause, ")");
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(c10::kCUDA)));
  const c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &memory, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(c10::kCUDA)));
  const c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &memory, keys, c10::dtype_or_default(dtype));
}

// A CPU tensor on the same memory.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  TORCH_CHECK(tensor.numel() == 0 || tensor.storage().nbytes() > 0,
              "CUDA error: an illegal memory access (the storage was freed)");
  auto* owner = new c10::Storage(tensor.storage());
  auto release = [](void* context) { delete static_cast<c10::Storage*>(context); };
  c10::DataPtr data(owner->mutable_data(), owner, release, Device(c10::kCPU));
  c10::Storage storage({}, owner->nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  const c10::DispatchKeySet keys(DispatchKey::CPU);
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return host;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() != from.is_cuda() && !non_blocking && to.numel()) host_waits("a blocking copy");
  on_host(to).copy_(on_host(from));
  return to;
}

bool touches_no_values(const c10::FunctionSchema& schema) {
  static const std::unordered_set<std::string> names{"aten::set_", "aten::resize_", "aten::is_set_to"};
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || names.count(schema.name());
}

// Whether the host needs values from the device, as the result or to learn the result's size.
bool reads_values(const std::string& name) {
  static const std::unordered_set<std::string> names{
      "aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::_unique2",
      "aten::bincount"};
  return names.count(name);
}

// One call's tensors, on their way to the CPU's kernel and back.
struct Call {
  std::optional<Device> device, stray;
  std::vector<std::pair<Tensor, Tensor>> written;

  Tensor lower(const Tensor& tensor, bool writes, bool may_be_on_cpu) {
    if (!tensor.defined()) return tensor;
    if (tensor.is_cuda() && !device) device = tensor.device();
    if (tensor.is_cuda() ? tensor.device() != *device : !may_be_on_cpu) stray = tensor.device();
    Tensor host = on_host(tensor);
    if (writes) written.emplace_back(tensor, host);
    return host;
  }

  void lower_argument(c10::IValue& value, const std::string& name, bool writes) {
    if (value.isTensor()) {
      const Tensor tensor = value.toTensor();
      value = lower(tensor, writes, tensor.defined() && tensor.dim() == 0 && !writes);
    } else if (value.isTensorList()) {
      std::vector<Tensor> list = value.toTensorVector();
      for (auto& tensor : list) tensor = lower(tensor, writes, false);
      value = list;
    } else if (value.isOptionalTensorList()) {
      const bool are_indices = name == "aten::index" || name == "aten::_index_put_impl_";
      c10::List<std::optional<Tensor>> list;
      for (auto& tensor : value.toOptionalTensorVector()) {
        const bool is_mask = tensor && tensor->is_cuda() && tensor->scalar_type() == at::kBool;
        if (is_mask && name == "aten::index") host_waits("indexing by a mask");
        list.push_back(tensor ? std::optional(lower(*tensor, writes, are_indices)) : tensor);
      }
      value = list;
    } else if (value.isDevice()) {
      device = value.toDevice();
      value = Device(c10::kCPU);
    }
  }

  // The kernel may have resized an `out=` argument, which gives it other memory.
  void write_back() {
    for (auto& [tensor, host] : written)
      if (tensor.sizes() != host.sizes() || tensor.const_data_ptr() != host.const_data_ptr())
        on_host(tensor.resize_(host.sizes())).copy_(host);
  }

  Tensor lift(const Tensor& host) {
    if (!host.defined()) return host;
    for (auto& [tensor, each] : written)
      if (each.is_same(host)) return tensor;
    Tensor tensor = empty_strided(host.sizes(), host.strides(), host.scalar_type(), {}, device, {});
    on_host(tensor).copy_(host);
    return tensor;
  }

  void lift_result(c10::IValue& value) {
    if (value.isTensor()) {
      value = lift(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<Tensor> list = value.toTensorVector();
      for (auto& tensor : list) tensor = lift(tensor);
      value = list;
    }
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  const c10::DispatchKeySet cpu(DispatchKey::CPU);
  const size_t first = stack->size() - schema.arguments().size();
  if (name == "aten::record_stream") return torch::jit::drop(*stack, 2);
  if (touches_no_values(schema)) {
    c10::DeviceGuard guard((*stack)[first].toTensor().device());
    return op.redispatchBoxed(cpu, stack);
  }
  if (reads_values(name)) host_waits(name);

  Call call;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const auto* alias = schema.arguments()[i].alias_info();
    call.lower_argument((*stack)[first + i], name, alias && alias->isWrite());
  }
  TORCH_CHECK(!call.stray, "Expected all tensors to be on the same device, but found at least two devices, ",
              *call.device, " and ", *call.stray, "! (in ", name, ")");
  op.redispatchBoxed(cpu, stack);
  call.write_back();
  for (size_t i = first; i < stack->size(); ++i) call.lift_result((*stack)[i]);
}
}  // namespace stand_in
