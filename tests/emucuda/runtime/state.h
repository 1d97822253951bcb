// The state of this process that every part of the runtime uses.
#pragma once
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "../bridge.h"

namespace {

constexpr int MAX_DEVICES = 8;
constexpr char DEVICE_NAME[] = "Emulated GPU";

enum DriverResult {
  DRIVER_SUCCESS = 0,
  DRIVER_OUT_OF_MEMORY = 2,
  DRIVER_NO_DEVICE = 100,
  DRIVER_NOT_SUPPORTED = 801,
};

// These are in the order of `COUNTERS` in __init__.py.
enum Counter {
  SYNCS,
  LAUNCHES,
  BYTES_TO_DEVICE,
  BYTES_TO_HOST,
  COPIES,
  MALLOCS,
  FREES,
  ALLOCATIONS,
  REFUSALS,
  ASSERTS,
  BYTES_READ_IN_PLACE,
  BYTES_WRITTEN_IN_PLACE,
  NUMBER_OF_COUNTERS,
};

std::atomic<int64_t> counters[NUMBER_OF_COUNTERS];
std::atomic<bool> has_context[MAX_DEVICES];
// Unlike `last_error`, this holds for all threads, and reading it leaves it.
std::atomic<cudaError_t> sticky_error{cudaSuccess};
thread_local Frame frame;
thread_local int current_device;
thread_local cudaError_t last_error;

// This guards the cards, the blocks and the late copies.
std::recursive_mutex memory_mutex;

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

// Stops the host code of the running operator with an error, after which its CPU kernel does all the work.
cudaError_t give_up() {
  frame.launched = frame.inside;
  frame.gave_up = frame.inside;
  return fail(cudaErrorNotSupported);
}

[[noreturn]] void crash(const char* reason) {
  fprintf(stderr, "emucuda: %s\n", reason);
  abort();
}

}  // namespace
