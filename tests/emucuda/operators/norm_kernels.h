// A CPU kernel for the backward of fused RMS norm, which torch has for CUDA alone.
#pragma once
#include <torch/library.h>

#include "tensors.h"

namespace {

auto rms_norm_backward(const Tensor& grad, const Tensor& input, at::IntArrayRef normalized_shape,
                       const Tensor& inverse_rms, const OptionalTensor& weight, std::array<bool, 2> wanted) {
  const Tensor row_scale = inverse_rms.reshape({-1, 1});
  const Tensor normed = input.reshape({row_scale.size(0), -1}) * row_scale;
  const Tensor grad_rows = grad.reshape_as(normed);
  const Tensor grad_normed = is_given(weight) ? grad_rows * weight->flatten() : grad_rows;
  const Tensor grad_input = (grad_normed - normed * (grad_normed * normed).mean(1, true)) * row_scale;
  return std::tuple(wanted[0] ? grad_input.reshape_as(input) : Tensor(),
                    wanted[1] ? (grad_rows * normed).sum(0).reshape(normalized_shape) : Tensor());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) { library.impl("_fused_rms_norm_backward", &rms_norm_backward); }
