// A CUDA tensor may lie in the host's memory. A kernel reaches that across the bus, and only if it is pinned.
#pragma once
#include <cstdio>

#include "../bridge.h"
#include "arguments.h"
#include "assertions.h"

namespace {

void touch(const c10::OperatorHandle& op, const Tensor& tensor, bool reads, bool writes) {
  if (!is_on_device(tensor) || tensor.numel() == 0) return;
  if (tensor.is_sparse()) {
    for (const Tensor& part : {tensor._indices(), tensor._values()})
      touch(op, part, reads, writes);
    return;
  }
  const int64_t size = std::min(tensor.nbytes(), tensor.storage().nbytes());  // It may be expanded.
  if (size == 0 || emu_touch(tensor.const_data_ptr(), size, reads, writes)) return;
  fprintf(stderr, "emucuda: %s touches host memory that is not pinned\n", op.schema().name().c_str());
  raise_if_asserted();
}

// Each tensor counts once and whole, though a real kernel may read a part of it, or read it many times.
void touch_all(const c10::OperatorHandle& op, const Stack& arguments, c10::ArrayRef<IValue> results) {
  const std::string& name = op.schema().name();
  const bool overwrites = name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_";
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& parameter = op.schema().arguments()[index];
    const bool writes = is_written(parameter) && parameter.name() != "grads";  // A fused optimizer's.
    for (const Tensor& tensor : tensors_in(arguments[index]))
      touch(op, tensor, !writes || !(overwrites || parameter.is_out()), writes);
  }
  for (size_t index = 0; index < results.size(); ++index) {
    if (op.schema().returns()[index].alias_info()) continue;
    for (const Tensor& tensor : tensors_in(results[index]))
      touch(op, tensor, false, true);
  }
}

}  // namespace
