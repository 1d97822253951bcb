// Reading an operator's arguments and results, which the dispatcher hands over as a stack of `IValue`s.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/cuda/CUDAFunctions.h>

#include "tensors.h"

namespace {

using c10::IValue;
using torch::jit::Stack;

// Batch norm writes to its running statistics, though its schema does not say so.
bool is_written(const c10::Argument& parameter) {
  const c10::AliasInfo* alias = parameter.alias_info();
  return (alias && alias->isWrite()) || parameter.name().starts_with("running_");
}

bool is_list_of_tensors(const IValue& value) { return value.isTensorList() || value.isOptionalTensorList(); }

// Returns the value with `replace(tensor)` in the place of each tensor in it.
IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> replace) {
  if (value.isTensor()) return replace(value.toTensor());
  if (!is_list_of_tensors(value)) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index)
    list.set(index, map_tensors(list.get(index), replace));
  return list;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  if (!is_list_of_tensors(value)) return {};
  std::vector<Tensor> tensors;
  for (const IValue& item : value.toListRef()) {
    if (item.isTensor()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

at::Device device_of(const Stack& arguments) {
  for (const IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().has_index()) return argument.toDevice();
    for (const Tensor& tensor : tensors_in(argument)) {
      if (is_on_device(tensor)) return tensor.device();
    }
  }
  return {at::kCUDA, c10::cuda::current_device()};
}

}  // namespace
