// Registers the stand-in with torch as its CUDA, and exports what cuda.py calls.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "kernels.h"

using namespace stand_in;

namespace at {
struct StandInHooks : CUDAHooksInterface {
  StandInHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return visible; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
};
C10_REGISTER_TYPED_CLASS(CUDAHooksRegistry, "CUDAHooks", StandInHooks)
}  // namespace at
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &memory)

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", stand_in::empty);
  m.impl("empty_strided", stand_in::empty_strided);
  m.impl("copy_", stand_in::copy);
}

TORCH_LIBRARY(stand_in, m) {
  m.def("on_host", on_host);
  m.def("host_waits", host_waits);
}

extern "C" {
int64_t live_bytes(int index) { return live[index]; }
int64_t peak_bytes(int index) { return peak[index]; }
void reset_peak(int index) { peak[index] = live[index].load(); }
void set_sync_debug_mode(int mode) { sync_debug_mode = SyncDebugMode(mode); }
int get_device() { return current; }
void set_device(int index) { current = index; }
void set_device_count(int count) { visible = count; }

void resize_storage(c10::StorageImpl* storage, int64_t bytes) {
  c10::DeviceGuard guard(storage->device());
  at::native::resize_bytes_cpu(storage, bytes);
}
}
