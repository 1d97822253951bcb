// Macros for the many functions that have next to nothing to do.
#pragma once
#include <atomic>
#include <cstdint>

namespace {

// A handle is a number that is never used twice, and points at nothing.
void* new_handle() {
  static std::atomic<intptr_t> last{0x1000};
  return reinterpret_cast<void*>(last += 0x100);
}

int create_handle(void** handle) {
  *handle = new_handle();
  return 0;
}

}  // namespace

// Exports `name` under another C++ name, so that it does not clash with NVIDIA's declaration.
#define STUB(name, result)                                          \
  extern "C" int stub_##name(void** first_argument) __asm__(#name); \
  int stub_##name(void** first_argument) { return result; }

#define SUCCEEDS(name) STUB(name, 0)
#define CREATES_HANDLE(name) STUB(name, create_handle(first_argument))
