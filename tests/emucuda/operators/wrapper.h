// Wraps each of torch's CUDA operators. Its own host code runs first, and checks, allocates and launches as
// on a GPU. If it launched anything, the CPU kernel then computes the values, in the same memory.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <cuda_runtime_api.h>

#include "../bridge.h"
#include "assertions.h"
#include "host_access.h"
#include "host_computation.h"
#include "journal.h"
#include "randomness.h"

namespace {

using c10::DispatchKey;

// This belongs to the innermost operator whose host code is running on this thread.
thread_local Journal* open_journal;

bool has_cpu_kernel(const c10::OperatorHandle& op) {
  return op.hasComputedKernelForDispatchKey(DispatchKey::CPU) ||
         op.hasComputedKernelForDispatchKey(DispatchKey::SparseCPU);
}

// Without a CPU kernel, the launch counts as one of the calling operator, which may have a CPU kernel.
void leave_to_caller(const c10::OperatorHandle& op, const Frame& outcome) {
  Frame& caller = *emu_frame();
  caller.launched = caller.inside;
  caller.gave_up = caller.inside && outcome.gave_up;
  TORCH_CHECK_NOT_IMPLEMENTED(caller.inside && !outcome.gave_up, "emucuda: ", op.schema().name(),
                              " has no CPU kernel");
}

class Wrapper final : public c10::OperatorKernel {
 public:
  explicit Wrapper(c10::SafeKernelFunction original) : original_(std::move(original)) {}

  // The arguments are at the top of the stack, and the results take their place.
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    // Not left to the host code, since CUB would remember an error for good, past `emu_clear_assert`.
    raise_if_asserted();
    // An outer operator has launched a kernel already, and so will compute it all.
    if (emu_frame()->launched) return original_.callBoxed(op, keys, stack);

    const size_t base = stack->size() - op.schema().arguments().size();
    const Stack arguments(stack->begin() + base, stack->end());
    std::optional<Draw> draw = draw_of(op, arguments);
    if (open_journal) open_journal->before_inner_call(op, arguments);

    Journal journal(arguments);
    const Frame outcome = run_host_code(op, keys, stack, journal);
    if (!outcome.launched) return;
    if (!has_cpu_kernel(op)) return leave_to_caller(op, outcome);

    const size_t results = outcome.gave_up ? 0 : stack->size() - base;
    touch_all(op, arguments, c10::ArrayRef<IValue>(*stack).slice(base, results));
    journal.take_back();
    if (draw && outcome.gave_up) draw->ensure_advanced();
    std::optional<Stack> planned;
    if (!outcome.gave_up) planned.emplace(stack->begin() + base, stack->end());
    stack->resize(base);
    try {
      for (IValue& result : HostComputation(op, arguments, std::move(planned)).run(draw)) {
        stack->push_back(std::move(result));
      }
    } catch (const c10::Error& error) {
      assert_as_on_a_gpu(op, error);
      throw;
    }
  }

 private:
  // Runs torch's own CUDA code in a new frame, and returns what the runtime noted there.
  Frame run_host_code(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack,
                      Journal& journal) {
    Frame& frame = *emu_frame();
    const Frame outer_frame = std::exchange(frame, Frame{.inside = true});
    Journal* outer_journal = std::exchange(open_journal, &journal);
    auto restore = c10::make_scope_exit([&] {
      frame = outer_frame;
      open_journal = outer_journal;
    });
    try {
      original_.callBoxed(op, keys, stack);
    } catch (const std::exception&) {
      if (!frame.gave_up) throw;
      cudaGetLastError();  // This clears the error with which the runtime stopped the host code.
    }
    return frame;
  }

  c10::SafeKernelFunction original_;
};

bool needs_wrapper(const c10::OperatorHandle& op, DispatchKey key) {
  const std::string& name = op.schema().name();
  if (!name.starts_with("aten::") && !name.starts_with("torchvision::")) return false;
  // These have no CUDA kernel of their own, but launch one, or call an operator that has no CPU kernel.
  const bool launches_anyway = name == "aten::copy_" || name.starts_with("aten::convolution");
  return op.hasKernelForDispatchKey(key) || (launches_anyway && key == DispatchKey::CUDA);
}

void wrap(const c10::OperatorHandle& op, DispatchKey key) {
  auto wrapper = std::make_unique<Wrapper>(op.getComputedKernelForDispatchKey(key));
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::move(wrapper));
  auto registration = c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel),
                                                                std::nullopt, nullptr, "emucuda");
  // Destroying the registration would remove the wrapper, so it is leaked.
  new c10::RegistrationHandleRAII(std::move(registration));
}

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void wrap_operators() {
  // Torch warns when a kernel is overridden.
  IgnoreWarnings ignore;
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    for (DispatchKey key : {DispatchKey::CUDA, DispatchKey::SparseCUDA}) {
      if (op && needs_wrapper(*op, key)) wrap(*op, key);
    }
  }
}

}  // namespace
