// CPU kernels for the fused LSTM and GRU cells, which torch has for CUDA alone. The gates have the letters
// that the documentation of `nn.LSTM` and `nn.GRU` gives them. A forward's last result is for its backward.
#pragma once
#include <torch/library.h>

#include "tensors.h"

namespace {

template <size_t COUNT>
std::array<Tensor, COUNT> split_columns(const Tensor& tensor) {
  std::array<Tensor, COUNT> parts;
  std::ranges::move(tensor.chunk(COUNT, 1), parts.begin());
  return parts;
}

auto lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cell,
               const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  const Tensor gates = input_gates + hidden_gates + or_zero(input_bias, cell) + or_zero(hidden_bias, cell);
  const auto [raw_i, raw_f, raw_g, raw_o] = split_columns<4>(gates);
  const Tensor i = raw_i.sigmoid();
  const Tensor f = raw_f.sigmoid();
  const Tensor g = raw_g.tanh();
  const Tensor o = raw_o.sigmoid();
  const Tensor next_cell = f * cell + i * g;
  return std::tuple(o * next_cell.tanh(), next_cell, at::cat({i, f, g, o}, 1));
}

auto lstm_cell_backward(const OptionalTensor& grad_next_hidden, const OptionalTensor& grad_next_cell,
                        const Tensor& cell, const Tensor& next_cell, const Tensor& saved, bool has_bias) {
  const auto [i, f, g, o] = split_columns<4>(saved);
  const Tensor squashed = next_cell.tanh();
  const Tensor grad_hidden = or_zero(grad_next_hidden, cell);
  const Tensor grad_cell = at::tanh_backward(grad_hidden * o, squashed) + or_zero(grad_next_cell, cell);
  const Tensor grad_i = at::sigmoid_backward(grad_cell * g, i);
  const Tensor grad_f = at::sigmoid_backward(grad_cell * cell, f);
  const Tensor grad_g = at::tanh_backward(grad_cell * i, g);
  const Tensor grad_o = at::sigmoid_backward(grad_hidden * squashed, o);
  const Tensor grad_gates = at::cat({grad_i, grad_f, grad_g, grad_o}, 1);
  return std::tuple(grad_gates, grad_cell * f, has_bias ? grad_gates.sum(0) : Tensor());
}

auto gru_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hidden,
              const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  const auto [input_r, input_z, input_n] = split_columns<3>(input_gates + or_zero(input_bias, hidden));
  const auto [hidden_r, hidden_z, hidden_n] = split_columns<3>(hidden_gates + or_zero(hidden_bias, hidden));
  const Tensor r = (input_r + hidden_r).sigmoid();
  const Tensor z = (input_z + hidden_z).sigmoid();
  const Tensor n = (input_n + r * hidden_n).tanh();
  return std::tuple(n + z * (hidden - n), at::cat({r, z, n, hidden, hidden_n}, 1));
}

auto gru_cell_backward(const Tensor& grad, const Tensor& saved, bool has_bias) {
  const auto [r, z, n, hidden, hidden_n] = split_columns<5>(saved);
  const Tensor grad_n = at::tanh_backward(grad - grad * z, n);
  const Tensor grad_r = at::sigmoid_backward(grad_n * hidden_n, r);
  const Tensor grad_z = at::sigmoid_backward(grad * (hidden - n), z);
  const Tensor grad_input_gates = at::cat({grad_r, grad_z, grad_n}, 1);
  const Tensor grad_hidden_gates = at::cat({grad_r, grad_z, grad_n * r}, 1);
  const Tensor grad_input_bias = has_bias ? grad_input_gates.sum(0) : Tensor();
  const Tensor grad_hidden_bias = has_bias ? grad_hidden_gates.sum(0) : Tensor();
  return std::tuple(grad_input_gates, grad_hidden_gates, grad * z, grad_input_bias, grad_hidden_bias);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_lstm_cell_backward_impl", &lstm_cell_backward);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
  library.impl("_thnn_fused_gru_cell_backward", &gru_cell_backward);
}
