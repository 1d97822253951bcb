// CPU kernels for the operators of SyncBatchNorm, which torch has for CUDA alone.
#pragma once
#include <torch/library.h>

#include "tensors.h"

namespace {

// One row for each channel.
Tensor by_channel(const Tensor& input) { return input.transpose(0, 1).reshape({input.size(1), -1}); }

// Shapes one value for each channel so that it broadcasts over `input`.
Tensor spread(const Tensor& values, const Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return values.reshape(shape);
}

auto local_statistics(const Tensor& input, double eps) {
  const Tensor rows = by_channel(input);
  const Tensor mean = rows.mean(1);
  return std::tuple(mean, ((rows - mean.unsqueeze(1)).square().mean(1) + eps).rsqrt());
}

auto joint_statistics(const Tensor&, const Tensor& means, const Tensor& inverse_deviations,
                      const OptionalTensor& running_mean, const OptionalTensor& running_variance,
                      double momentum, double eps, const Tensor& counts) {
  const Tensor total = counts.sum(), shares = (counts / total).unsqueeze(1);
  const Tensor mean = (means * shares).sum(0);
  const Tensor variance = ((inverse_deviations.pow(-2) - eps + (means - mean).square()) * shares).sum(0);
  if (is_given(running_mean)) running_mean->lerp_(mean, momentum);
  if (is_given(running_variance)) running_variance->lerp_(variance * total / (total - 1), momentum);
  return std::tuple(mean, (variance + eps).rsqrt());
}

Tensor normalize(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                 const Tensor& mean, const Tensor& inverse_deviation, double) {
  const Tensor scale = is_given(weight) ? inverse_deviation * *weight : inverse_deviation;
  const Tensor output = (input - spread(mean, input)) * spread(scale, input);
  return is_given(bias) ? output + spread(*bias, input) : output;
}

auto gradient_sums(const Tensor& grad, const Tensor& input, const Tensor& mean, const Tensor& inverse_deviation,
                   const OptionalTensor&, bool for_input, bool for_weight, bool for_bias) {
  const Tensor sum = by_channel(grad).sum(1);
  const Tensor centred_sum = by_channel(grad * (input - spread(mean, input))).sum(1);
  return std::tuple(for_input ? sum : Tensor(), for_input ? centred_sum : Tensor(),
                    for_weight ? centred_sum * inverse_deviation : Tensor(), for_bias ? sum : Tensor());
}

Tensor input_gradient(const Tensor& grad, const Tensor& input, const Tensor& mean, const Tensor& inverse_deviation,
                      const OptionalTensor& weight, const Tensor& sum, const Tensor& centred_sum,
                      const Tensor& counts) {
  const Tensor total = counts.sum(), slope = centred_sum * inverse_deviation.square() / total;
  const Tensor scale = is_given(weight) ? inverse_deviation * *weight : inverse_deviation;
  const Tensor centred = input - spread(mean, input);
  return (grad - spread(sum / total, input) - centred * spread(slope, input)) * spread(scale, input);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("batch_norm_stats", &local_statistics);
  library.impl("batch_norm_gather_stats_with_counts", &joint_statistics);
  library.impl("batch_norm_elemt", &normalize);
  library.impl("batch_norm_backward_reduce", &gradient_sums);
  library.impl("batch_norm_backward_elemt", &input_gradient);
}
