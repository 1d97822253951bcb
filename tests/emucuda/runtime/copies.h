// Copying and filling memory. Once an operator has launched a kernel these write nothing, because the
// operator's CPU kernel must find its inputs as they were.
#pragma once
#include <cstring>

#include "late_copies.h"
#include "memory.h"
#include "state.h"

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  if (sticky_error) return sticky_error;
  std::lock_guard lock(memory_mutex);
  const cudaMemoryType target = memory_type(to);
  const cudaMemoryType source = memory_type(from);
  const bool to_device = target == cudaMemoryTypeDevice;
  const bool from_device = source == cudaMemoryTypeDevice;
  const bool names_device_as_target = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool names_device_as_source = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (size && ((names_device_as_target && target == cudaMemoryTypeUnregistered) ||
               (names_device_as_source && source == cudaMemoryTypeUnregistered))) {
    return fail(cudaErrorInvalidValue);
  }
  ++counters[COPIES];
  if (to_device != from_device) counters[to_device ? BYTES_TO_DEVICE : BYTES_TO_HOST] += size;

  if (frame.launched) {
    if (to_device || names_device_as_target) return cudaSuccess;
    // The host code wants to read what its kernel computed, and there is nothing to read.
    wait_for_device();
    return give_up();
  }
  if (source == cudaMemoryTypeHost) deliver_late_copies();
  if (target == cudaMemoryTypeHost) {
    copy_later(to, from, size);
    return cudaSuccess;
  }
  memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error == cudaSuccess ? wait_for_device() : error;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, nullptr);
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  if (sticky_error) return sticky_error;
  if (frame.launched || size == 0) return cudaSuccess;
  if (!emu_touch(to, size, false, true)) return sticky_error;
  memset(to, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  ++counters[LAUNCHES];
  return cudaMemset(to, value, size);
}

}  // extern "C"
