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
// A kernel is about to use this memory. False if no GPU could reach it, which spoils the context.
bool emu_touch(const void* address, int64_t size, bool reads, bool writes);
bool emu_is_on_card(const void* address);
// Bytes of CUDA tensors that lie in the host's memory, as in a `MemPool` with an allocator of its own.
int64_t emu_add_to_pooled(int device, int64_t size);
int64_t emu_tensor_limit(int device);
// Counts a request to torch's allocator, and says whether to refuse it.
bool emu_refuses(int64_t size, bool past_tensor_limit);
}
