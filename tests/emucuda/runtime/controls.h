// What __init__.py and the operators library call.
#pragma once
#include <optional>

#include "cards.h"
#include "state.h"

namespace {

constexpr int64_t NEVER = -1;
std::atomic<int64_t> allocation_to_refuse{NEVER};
std::atomic<int64_t> smallest_counted{1};
std::optional<int64_t> tensor_limits[MAX_DEVICES];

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
void emu_clear_assert() { has_asserted = false; }

void emu_assert() {
  ++counters[ASSERTS];
  has_asserted = true;
}

bool emu_refuses(int64_t size, bool past_tensor_limit) {
  if (size == 0 || size < smallest_counted) return false;
  const bool planted = counters[ALLOCATIONS]++ == allocation_to_refuse;
  if (!planted && !past_tensor_limit) return false;
  ++counters[REFUSALS];
  return true;
}

}  // extern "C"
