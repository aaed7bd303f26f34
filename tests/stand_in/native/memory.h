// Device memory and pinned memory. Both are host memory; the first is labelled "cuda" and counted.
#pragma once
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "devices.h"

namespace stand_in {
std::atomic<int64_t> live[kDevices], peak[kDevices];

struct DeviceMemory final : c10::Allocator {
  struct Block {
    c10::DataPtr host;
    int64_t bytes;
    DeviceIndex index;
  };

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    live[block->index] -= block->bytes;
    delete block;
  }

  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(current < visible, "CUDA error: invalid device ordinal");
    auto* block = new Block{c10::GetCPUAllocator()->allocate(bytes), int64_t(bytes), current};
    peak[current] = std::max<int64_t>(peak[current], live[current] += bytes);
    return {block->host.get(), block, release, Device(c10::kCUDA, current)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;

struct PinnedMemory final : c10::Allocator {
  static inline std::mutex mutex;
  static inline std::unordered_set<const void*> blocks;

  static bool holds(const void* data) {
    std::lock_guard lock(mutex);
    return blocks.count(data);
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    std::free(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    std::lock_guard lock(mutex);
    blocks.insert(data);
    return {data, data, release, Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_memory;
}  // namespace stand_in
