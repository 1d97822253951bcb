// Sees each request to torch's caching allocator, and refuses those that the controls choose.
#pragma once
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <bit>

#include "../bridge.h"

namespace {

using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);
Allocate original_allocate;

bool passes_tensor_limit(int64_t size) {
  const c10::DeviceIndex device = c10::cuda::current_device();
  const int64_t limit = emu_tensor_limit(device);
  if (limit == NO_LIMIT) return false;
  constexpr auto ALL_POOLS = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device);
  return size > limit - stats.requested_bytes[ALL_POOLS].current;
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
  if (emu_refuses(size, passes_tensor_limit(size))) return refuse(allocator, size);
  return original_allocate(allocator, size);
}

// In the Itanium C++ ABI, a pointer to a virtual function starts with its offset in the table, plus one.
size_t slot_of_allocate() {
  const auto pointer = std::bit_cast<std::array<size_t, 2>>(&c10::Allocator::allocate);
  return (pointer[0] - 1) / sizeof(void*);
}

// Torch has no hook for this, so the allocator gets a copy of its table of virtual functions, with `allocate`
// replaced.
void hook_allocator() {
  constexpr int HEADER_SLOTS = 2;  // An offset and the type's description come before the functions.
  constexpr int SLOTS = 128;       // This is more than the allocator has.
  static void* copy[SLOTS];
  c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
  void**& table = *reinterpret_cast<void***>(allocator);
  std::copy_n(table - HEADER_SLOTS, SLOTS, copy);

  void*& entry = copy[HEADER_SLOTS + slot_of_allocate()];
  original_allocate = reinterpret_cast<Allocate>(entry);
  entry = reinterpret_cast<void*>(&hooked_allocate);
  table = copy + HEADER_SLOTS;
}

}  // namespace
