// A CUDA kernel cannot raise. Where its CPU twin raises for an index, it asserts, and so spoils the context.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/cuda/CUDAException.h>

#include <algorithm>
#include <cstdio>
#include <string_view>

#include "../bridge.h"

namespace {

// The CPU kernels have no one type of error for a bad index.
constexpr std::string_view WORDS_FOR_A_BAD_INDEX[] = {
    "out of bounds", "out of range", "out of DATA bounds", "valid range", "Expected idx", "invalid max index",
};

bool would_assert(const c10::OperatorHandle& op, std::string_view error) {
  // Some operators check their indices with this one, such as an `index_put_` that accumulates.
  if (op.schema().name() == "aten::_assert_async") return true;
  return std::ranges::any_of(WORDS_FOR_A_BAD_INDEX,
                             [&](std::string_view words) { return error.find(words) != error.npos; });
}

void raise_if_asserted() {
  const cudaError_t error = cudaPeekAtLastError();
  if (error == cudaErrorAssert || error == cudaErrorIllegalAddress) C10_CUDA_CHECK(error);
}

// Call this with what a CPU kernel has raised. As on a GPU, only stderr learns what was wrong.
void assert_as_on_a_gpu(const c10::OperatorHandle& op, const c10::Error& error) {
  if (!would_assert(op, error.msg())) return;
  fprintf(stderr, "emucuda: %s: Assertion failed: %s\n", op.schema().name().c_str(), error.msg().c_str());
  emu_assert();
  raise_if_asserted();
}

}  // namespace
