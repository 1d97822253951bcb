// What __init__.py and the operators library call.
#pragma once
#include <optional>

#include "cards.h"
#include "memory.h"
#include "state.h"

namespace {

constexpr int64_t NEVER = -1;
std::atomic<int64_t> allocation_to_refuse{NEVER};
std::atomic<int64_t> smallest_counted{1};
std::optional<int64_t> tensor_limits[MAX_DEVICES];
std::atomic<int64_t> pooled[MAX_DEVICES];

}  // namespace

extern "C" {

Frame* emu_frame() { return &frame; }
int64_t emu_counter(int64_t counter) { return counters[counter]; }
int64_t emu_device_count() { return visible_cards().size(); }
void emu_close_cards() { close_cards(); }
void emu_set_total(int64_t device, int64_t bytes) { card_at(card_of(device)).total = bytes; }
void emu_hold(int64_t device, int64_t bytes) { card_at(card_of(device)).held_by_neighbour = bytes; }
void emu_fail_in(int64_t n) { allocation_to_refuse = n < 0 ? NEVER : counters[ALLOCATIONS] + n; }
void emu_set_smallest(int64_t bytes) { smallest_counted = bytes; }
void emu_set_tensor_limit(int64_t device, int64_t bytes) { tensor_limits[device] = bytes; }
int64_t emu_tensor_limit(int device) { return tensor_limits[device].value_or(NO_LIMIT); }
int64_t emu_add_to_pooled(int device, int64_t bytes) { return pooled[device] += bytes; }
int64_t emu_registered_bytes() { return registered_bytes; }
void emu_set_pin_limit(int64_t bytes) { pin_limit = bytes; }
void emu_clear_assert() { sticky_error = cudaSuccess; }

void emu_assert() {
  ++counters[ASSERTS];
  sticky_error = cudaErrorAssert;
}

bool emu_touch(const void* address, int64_t size, bool reads, bool writes) {
  std::lock_guard lock(memory_mutex);
  const cudaMemoryType type = memory_type(address);
  if (type == cudaMemoryTypeHost) {
    deliver_late_copies_to(address);
    counters[BYTES_READ_IN_PLACE] += reads * size;
    counters[BYTES_WRITTEN_IN_PLACE] += writes * size;
  } else if (type == cudaMemoryTypeUnregistered) {
    ++counters[ASSERTS];
    sticky_error = cudaErrorIllegalAddress;
  }
  return type != cudaMemoryTypeUnregistered;
}

bool emu_is_on_card(const void* address) {
  std::lock_guard lock(memory_mutex);
  return memory_type(address) == cudaMemoryTypeDevice;
}

bool emu_refuses(int64_t size, bool past_tensor_limit) {
  if (size == 0 || size < smallest_counted) return false;
  const bool planted = counters[ALLOCATIONS]++ == allocation_to_refuse;
  if (!planted && !past_tensor_limit) return false;
  ++counters[REFUSALS];
  return true;
}

}  // extern "C"
