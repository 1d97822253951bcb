// CPU kernels for flash and memory-efficient attention, which torch has for CUDA alone.
//
// A result left undefined keeps the uninitialised tensor that the host code allocated. The backward kernels
// here do not read those.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <torch/library.h>

#include "tensors.h"

namespace {

struct AttentionGradients {
  Tensor query, key, value, bias;
};

// Plain attention. The backward builds it again, and gets the same dropout from the same seed.
class Attention {
 public:
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias,
            double dropout, bool causal, std::optional<double> scale, const Tensor& seed)
      : heads_per_key_(query.size(1) / key.size(1)),
        scale_(scale.value_or(1 / std::sqrt(query.size(-1)))),
        query_(query),
        key_(key.repeat_interleave(heads_per_key_, 1)),
        value_(value.repeat_interleave(heads_per_key_, 1)) {
    Tensor scores = query_.matmul(key_.mT()) * scale_ + or_zero(bias, query_);
    if (causal) scores.masked_fill_(at::ones_like(scores, at::kBool).triu(1), -INFINITY);
    weights_ = at::_safe_softmax(scores, -1);
    kept_ = at::ones_like(weights_);
    if (dropout) {
      const auto generator = at::detail::createCPUGenerator(seed.flatten()[0].item().toLong());
      kept_.bernoulli_(1 - dropout, generator).div_(1 - dropout);
    }
  }

  Tensor forward() const { return (weights_ * kept_).matmul(value_); }

  AttentionGradients backward(const Tensor& grad) const {
    const Tensor grad_weights = grad.matmul(value_.mT()) * kept_;
    const Tensor grad_scores = at::_softmax_backward_data(grad_weights, weights_, -1, weights_.scalar_type());
    return {
        .query = grad_scores.matmul(key_) * scale_,
        .key = sum_shared_heads(grad_scores.mT().matmul(query_) * scale_),
        .value = sum_shared_heads((weights_ * kept_).mT().matmul(grad)),
        .bias = grad_scores,
    };
  }

 private:
  Tensor sum_shared_heads(const Tensor& grad) const { return grad.unflatten(1, {-1, heads_per_key_}).sum(2); }

  int64_t heads_per_key_;
  double scale_;
  Tensor query_, key_, value_, weights_, kept_;
};

Tensor draw_seed(at::IntArrayRef shape) { return at::randint(1 << 30, shape, at::kLong); }

auto flash_attention(const Tensor& query, const Tensor& key, const Tensor& value, double dropout, bool causal,
                     bool /*return_debug_mask*/, std::optional<double> scale) {
  const Tensor seed = draw_seed({2});
  const Tensor output = Attention(query, key, value, {}, dropout, causal, scale, seed).forward();
  const Tensor unfilled;
  return std::tuple(output, unfilled, unfilled, unfilled, query.sym_size(2), key.sym_size(2), seed, unfilled,
                    unfilled);
}

auto flash_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                              const Tensor& /*output*/, const Tensor& /*log_sum_exp*/,
                              const Tensor& /*cum_seq_q*/, const Tensor& /*cum_seq_k*/, c10::SymInt /*max_q*/,
                              c10::SymInt /*max_k*/, double dropout, bool causal, const Tensor& seed,
                              const Tensor& /*offset*/, std::optional<double> scale) {
  const auto grads = Attention(query, key, value, {}, dropout, causal, scale, seed).backward(grad);
  return std::tuple(grads.query, grads.key, grads.value);
}

auto efficient_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const OptionalTensor& bias, bool /*compute_log_sum_exp*/, double dropout,
                         bool causal, std::optional<double> scale) {
  const Tensor seed = draw_seed({});
  const Tensor output = Attention(query, key, value, bias, dropout, causal, scale, seed).forward();
  const Tensor unfilled;
  return std::tuple(output, unfilled, seed, unfilled);
}

auto efficient_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                                  const Tensor& value, const Tensor& bias, const Tensor& /*output*/,
                                  const Tensor& /*log_sum_exp*/, const Tensor& seed, const Tensor& /*offset*/,
                                  double dropout, std::array<bool, 4> wanted, bool causal,
                                  std::optional<double> scale) {
  const auto grads = Attention(query, key, value, bias, dropout, causal, scale, seed).backward(grad);
  return std::tuple(grads.query, grads.key, grads.value, wanted[3] ? grads.bias : Tensor());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("_scaled_dot_product_flash_attention", &flash_attention);
  library.impl("_scaled_dot_product_flash_attention_backward", &flash_attention_backward);
  library.impl("_scaled_dot_product_efficient_attention", &efficient_attention);
  library.impl("_scaled_dot_product_efficient_attention_backward", &efficient_attention_backward);
}
