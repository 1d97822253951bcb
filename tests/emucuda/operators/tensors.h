// Moving tensors between the device and the host, which share their memory here.
#pragma once
#include <ATen/ATen.h>

#include "../bridge.h"

namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool is_on_device(const Tensor& tensor) { return tensor.defined() && tensor.is_cuda(); }
bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

Tensor or_zero(const OptionalTensor& tensor, const Tensor& like) {
  return is_given(tensor) ? *tensor : at::zeros({}, like.options());
}

Tensor sparse_like(const Tensor& sparse, const Tensor& indices, const Tensor& values) {
  const auto options = sparse.options().device(values.device());
  return at::_sparse_coo_tensor_unsafe(indices, values, sparse.sizes(), options, sparse.is_coalesced());
}

// Returns the same memory, as a CPU tensor.
Tensor host_view(const Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  if (tensor.is_sparse())
    return sparse_like(tensor, host_view(tensor._indices()), host_view(tensor._values()));
  const auto options = tensor.options().device(at::kCPU);
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  void* data = const_cast<void*>(tensor.const_data_ptr());
  emu_touch(data, 0, false, false);  // Another thread may have moved it since the launch, by a late copy.
  Tensor view = at::from_blob(data, tensor.sizes(), tensor.strides(), options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// Unlike `Tensor::to`, this adds nothing to the counters of copies and waits.
Tensor device_copy(const Tensor& tensor, at::Device device) {
  if (!tensor.defined()) return tensor;
  if (tensor.is_sparse()) {
    return sparse_like(tensor, device_copy(tensor._indices(), device), device_copy(tensor._values(), device));
  }
  Tensor copy = at::empty_like(tensor, tensor.options().device(device));
  if (copy.numel()) emu_touch(copy.const_data_ptr(), copy.nbytes(), false, true);
  host_view(copy).copy_(tensor);
  return copy;
}

}  // namespace
