// An operator may write to its arguments through other operators, and launch a kernel only then. Its CPU
// kernel starts from the beginning, so those writes are taken back first.
#pragma once
#include <algorithm>
#include <map>

#include "arguments.h"

namespace {

class Journal {
 public:
  explicit Journal(const Stack& arguments) : arguments_(arguments) {}

  // Saves those of this operator's arguments that an inner operator is about to write.
  void before_inner_call(const c10::OperatorHandle& inner, const Stack& inner_arguments) {
    for (size_t index = 0; index < inner_arguments.size(); ++index) {
      if (!is_written(inner.schema().arguments()[index])) continue;
      for (const Tensor& target : tensors_in(inner_arguments[index]))
        save(target);
    }
  }

  void take_back() {
    for (const auto& [storage, bytes] : saved_) {
      const size_t size = std::min(bytes.size(), storage->nbytes());
      std::copy_n(bytes.begin(), size, static_cast<char*>(storage->mutable_data()));
    }
  }

 private:
  bool aliases_an_argument(const Tensor& target) const {
    for (const IValue& argument : arguments_) {
      for (const Tensor& tensor : tensors_in(argument)) {
        if (tensor.has_storage() && tensor.is_alias_of(target)) return true;
      }
    }
    return false;
  }

  void save(const Tensor& target) {
    if (!target.defined() || !target.has_storage() || !aliases_an_argument(target)) return;
    c10::StorageImpl* storage = target.storage().unsafeGetStorageImpl();
    if (storage->nbytes() && target.is_cuda()) emu_touch(storage->data(), 0, false, false);
    const char* bytes = static_cast<const char*>(storage->data());
    saved_.try_emplace(storage, bytes, bytes + storage->nbytes());
  }

  const Stack& arguments_;
  std::map<c10::StorageImpl*, std::vector<char>> saved_;
};

}  // namespace
