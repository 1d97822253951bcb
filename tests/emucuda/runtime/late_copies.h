// Copies to pinned memory arrive as late as CUDA allows, so that code which forgets to wait reads stale data.
#pragma once
#include <cstring>
#include <vector>

#include "state.h"

namespace {

struct LateCopy {
  void* to;
  std::vector<char> content;
};

// The list is never destroyed, because torch still calls CUDA while the process exits.
std::vector<LateCopy>& late_copies() {
  static auto* copies = new std::vector<LateCopy>;
  return *copies;
}

void copy_later(void* to, const void* from, size_t size) {
  const char* bytes = static_cast<const char*>(from);
  late_copies().push_back({to, std::vector<char>(bytes, bytes + size)});
}

cudaError_t deliver_late_copies() {
  if (sticky_error) return sticky_error;
  std::lock_guard lock(memory_mutex);
  for (const LateCopy& copy : late_copies())
    memcpy(copy.to, copy.content.data(), copy.content.size());
  late_copies().clear();
  return cudaSuccess;
}

// All other work is done by the time that it has been launched.
cudaError_t wait_for_device() {
  ++counters[SYNCS];
  return deliver_late_copies();
}

}  // namespace
