// What the operators library needs from the runtime library.
#pragma once
#include <cstdint>

// The state of the innermost operator that runs on this thread.
struct Frame {
  bool inside;    // An operator is running.
  bool launched;  // It has launched a kernel, so what it holds on the device is not yet computed.
  bool gave_up;   // It then needed those values, or a library that is not here, and was told of an error.
  bool refusing;  // cudaMalloc fails.
};

constexpr int64_t NO_LIMIT = -1;

extern "C" {
Frame* emu_frame();
// A kernel's assertion has failed, so from now on CUDA's calls do too.
void emu_assert();
int64_t emu_tensor_limit(int device);
// Counts a request to torch's allocator, and says whether to refuse it.
bool emu_refuses(int64_t size, bool past_tensor_limit);
}
