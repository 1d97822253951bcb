// A random operator's CPU kernel is seeded from the CUDA generator, so that saving and restoring that
// generator works as on a GPU, and the CPU's generator is left alone.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <mutex>

#include "arguments.h"

namespace {

// The place in a CUDA generator's sequence at which an operator started.
struct Draw {
  at::Generator generator;
  uint64_t offset;

  // The host code advances the generator, unless it gave up before it came to that.
  void ensure_advanced() {
    constexpr uint64_t SMALLEST_STEP = 4;
    if (generator.get_offset() == offset) generator.set_offset(offset + SMALLEST_STEP);
  }

  // The CPU's generator uses only 32 bits of its seed, so both numbers are hashed into those.
  uint64_t host_seed() const {
    const uint64_t combined = generator.current_seed() * 0x9E3779B97F4A7C15 + offset + 1;
    return (combined * 0xBF58476D1CE4E5B9) >> 32;
  }
};

at::Generator generator_of(const Stack& arguments) {
  for (const IValue& argument : arguments) {
    if (argument.isGenerator()) return argument.toGenerator();
  }
  return at::globalContext().defaultGenerator(device_of(arguments));
}

std::optional<Draw> draw_of(const c10::OperatorHandle& op, const Stack& arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
  const at::Generator generator = generator_of(arguments);
  if (!generator.defined() || !generator.device().is_cuda()) return std::nullopt;
  return Draw{generator, generator.get_offset()};
}

void call_with_host_seed(const c10::OperatorHandle& op, Stack& stack, uint64_t seed) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const Tensor state = generator.get_state();
  auto restore = c10::make_scope_exit([&] { generator.set_state(state); });
  generator.set_current_seed(seed);
  op.callBoxed(stack);
}

}  // namespace
