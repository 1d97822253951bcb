// Gives CUDA operators their values. The runtime loads this library as torch starts CUDA.
//
// The headers hold definitions, and only this file compiles them, because torch's headers are slow to read.
#include <ATen/Context.h>

#include "allocator_hook.h"
#include "attention_kernels.h"
#include "norm_kernels.h"
#include "rnn_kernels.h"
#include "sync_norm_kernels.h"
#include "wrapper.h"

namespace {

bool install() {
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  wrap_operators();
  hook_allocator();
  return true;
}

[[maybe_unused]] const bool installed = install();

}  // namespace
