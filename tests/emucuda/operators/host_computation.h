// Computes a CUDA operator's values with its CPU kernel.
#pragma once
#include <ATen/record_function.h>

#include <unordered_map>

#include "arguments.h"
#include "randomness.h"
#include "tensors.h"

namespace {

bool is_16_bit(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

// Each CUDA tensor among the arguments gets a twin on the CPU: the same memory where it can be, or a copy.
class HostComputation {
 public:
  // `planned` holds the results that the host code allocated. There are none if it gave up.
  HostComputation(const c10::OperatorHandle& op, const Stack& arguments, std::optional<Stack> planned)
      : op_(op),
        arguments_(arguments),
        planned_(std::move(planned)),
        device_(device_of(arguments)),
        widens_(planned_ && !needs_exact_type(op)) {}

  Stack run(const std::optional<Draw>& draw) {
    // Autograd, autocast, dispatch modes and the profiler have seen the CUDA call, and must not see a second.
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::autocast_dispatch_keyset | c10::python_ks);
    at::DisableRecordFunctionGuard unrecorded;

    Stack stack;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      stack.push_back(host_argument(op_.schema().arguments()[index], arguments_[index]));
    }
    if (draw) {
      call_with_host_seed(op_, stack, draw->host_seed());
    } else {
      op_.callBoxed(stack);
    }
    for (const Tensor& tensor : written_)
      write_back(tensor);
    for (size_t index = 0; index < stack.size(); ++index)
      stack[index] = device_result(stack[index], index);
    return stack;
  }

 private:
  static bool needs_exact_type(const c10::OperatorHandle& op) {
    return op.schema().name() == "aten::copy_" || op.schema().name() == "aten::nextafter";
  }

  Tensor& twin_of(const Tensor& tensor) { return twins_[tensor.unsafeGetTensorImpl()]; }

  Tensor make_twin(const Tensor& tensor, const c10::Argument& parameter) const {
    const Tensor view = host_view(tensor);
    if (widens_ && is_16_bit(tensor.scalar_type())) return view.to(at::kFloat);
    // A view cannot grow, so what the CPU kernel may resize is a copy.
    const bool size_unknown = tensor.is_sparse() || (parameter.is_out() && !planned_);
    return is_written(parameter) && size_unknown ? view.clone() : view;
  }

  IValue host_argument(const c10::Argument& parameter, const IValue& value) {
    if (value.isDevice()) return at::Device(at::kCPU);
    if (value.isGenerator()) return IValue();
    // The CPU's softmax refuses this option, and its input has been widened already.
    if (parameter.name() == "half_to_float") return false;
    const bool is_dtype = value.isInt() && parameter.name().ends_with("dtype");
    if (widens_ && is_dtype && is_16_bit(value.toScalarType())) return at::kFloat;

    return map_tensors(value, [&](const Tensor& tensor) {
      if (!is_on_device(tensor)) return tensor;
      Tensor& twin = twin_of(tensor);
      if (!twin.defined()) twin = make_twin(tensor, parameter);
      if (is_written(parameter)) written_.push_back(tensor);
      return twin;
    });
  }

  void write_back(const Tensor& tensor) {
    const Tensor& twin = twin_of(tensor);
    if (tensor.is_sparse()) {
      tensor.copy_(device_copy(twin, device_));
    } else if (twin.const_data_ptr() != tensor.const_data_ptr()) {
      if (tensor.sizes() != twin.sizes()) tensor.resize_(twin.sizes());
      host_view(tensor).copy_(twin);
    }
  }

  IValue device_result(const IValue& result, size_t index) {
    const auto outputs = planned_ ? tensors_in((*planned_)[index]) : std::vector<Tensor>();
    size_t next = 0;
    return map_tensors(result, [&](const Tensor& computed) {
      return device_tensor(computed, next < outputs.size() ? outputs[next++] : Tensor());
    });
  }

  // Where it can, this returns `output`, the tensor that the host code allocated, with the computed values.
  Tensor device_tensor(const Tensor& computed, const Tensor& output) {
    for (const Tensor& tensor : written_) {
      if (computed.is_same(twin_of(tensor))) return tensor;
    }
    if (planned_ && !computed.defined()) return output;
    if (!output.defined() || output.is_sparse()) return device_copy(computed, device_);
    // What an operator saves for its backward can have another shape on a CPU.
    if (output.sizes() != computed.sizes()) return device_copy(computed.to(output.scalar_type()), device_);
    host_view(output).copy_(computed);
    return output;
  }

  const c10::OperatorHandle& op_;
  const Stack& arguments_;
  const std::optional<Stack> planned_;
  const at::Device device_;
  const bool widens_;  // As CUDA kernels do, it computes in float32 what is stored in 16 bits.
  std::unordered_map<c10::TensorImpl*, Tensor> twins_;
  std::vector<Tensor> written_;
};

}  // namespace
