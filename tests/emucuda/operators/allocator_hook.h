// Sees each request to torch's caching allocator, and refuses those that the controls choose.
#pragma once
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <bit>
#include <mutex>

#include "../bridge.h"

namespace {

using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);
using BeginPool = void (*)(c10::Allocator*, c10::DeviceIndex, c10::MempoolId_t, std::function<bool(cudaStream_t)>);
using EndPool = void (*)(c10::Allocator*, c10::DeviceIndex, c10::MempoolId_t);
Allocate original_allocate;
BeginPool original_begin_pool;
EndPool original_end_pool;
thread_local int open_pools;  // The controls stand for a full card, and so leave a `MemPool` alone.

bool passes_tensor_limit(int64_t size) {
  const c10::DeviceIndex device = c10::cuda::current_device();
  const int64_t limit = emu_tensor_limit(device);
  if (limit == NO_LIMIT) return false;
  constexpr auto ALL_POOLS = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device);
  return size > limit - stats.requested_bytes[ALL_POOLS].current + emu_add_to_pooled(device, 0);
}

// Asks torch's allocator on a stream that has nothing cached, while cudaMalloc fails. The allocator then
// empties its cache, tries again, counts the OOM and words the error, all by itself.
c10::DataPtr refuse(c10::Allocator* allocator, size_t size) {
  const auto unused_stream = reinterpret_cast<cudaStream_t>(0x800);  // The runtime's handles start above it.
  c10::cuda::CUDAStreamGuard guard(
      c10::cuda::getStreamFromExternal(unused_stream, c10::cuda::current_device()));
  emu_frame()->refusing = true;
  auto restore = c10::make_scope_exit([] { emu_frame()->refusing = false; });
  return original_allocate(allocator, size);
}

c10::DataPtr hooked_allocate(c10::Allocator* allocator, size_t size) {
  if (!open_pools && emu_refuses(size, passes_tensor_limit(size))) return refuse(allocator, size);
  return original_allocate(allocator, size);
}

void count_pooled_bytes() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
    const int sign = (entry.action_ == entry.ALLOC) - (entry.action_ == entry.FREE_COMPLETED);
    if (sign && !emu_is_on_card(reinterpret_cast<const void*>(entry.addr_))) {
      emu_add_to_pooled(entry.device_, sign * static_cast<int64_t>(entry.size_));
    }
  });
}

void hooked_begin_pool(c10::Allocator* allocator, c10::DeviceIndex device, c10::MempoolId_t pool,
                       std::function<bool(cudaStream_t)> filter) {
  static std::once_flag first;  // The allocator has not started when this library is loaded.
  std::call_once(first, count_pooled_bytes);
  original_begin_pool(allocator, device, pool, std::move(filter));
  ++open_pools;
}

void hooked_end_pool(c10::Allocator* allocator, c10::DeviceIndex device, c10::MempoolId_t pool) {
  open_pools = std::max(open_pools - 1, 0);
  original_end_pool(allocator, device, pool);
}

// In the Itanium C++ ABI, a pointer to a virtual function starts with its offset in the table, plus one.
template <class Method, class Function>
Function replace(void** table, Method method, Function replacement) {
  const size_t slot = (std::bit_cast<std::array<size_t, 2>>(method)[0] - 1) / sizeof(void*);
  return reinterpret_cast<Function>(std::exchange(table[slot], reinterpret_cast<void*>(replacement)));
}

// Torch has no hook for this, so the allocator gets a copy of its table of virtual functions, with some of them
// replaced.
void hook_allocator() {
  constexpr int HEADER_SLOTS = 2;  // An offset and the type's description come before the functions.
  constexpr int SLOTS = 128;       // This is more than the allocator has.
  static void* copy[SLOTS];
  c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
  void**& table = *reinterpret_cast<void***>(allocator);
  std::copy_n(table - HEADER_SLOTS, SLOTS, copy);

  using Allocator = c10::cuda::CUDACachingAllocator::CUDAAllocator;
  table = copy + HEADER_SLOTS;
  original_allocate = replace(table, &c10::Allocator::allocate, &hooked_allocate);
  original_begin_pool = replace(table, &Allocator::beginAllocateToPool, &hooked_begin_pool);
  original_end_pool = replace(table, &Allocator::endAllocateToPool, &hooked_end_pool);
}

}  // namespace
