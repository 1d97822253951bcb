// Device memory is host memory that is counted against a card.
#pragma once
#include <sys/mman.h>

#include <map>

#include "cards.h"
#include "late_copies.h"
#include "state.h"
#include "stubs.h"

namespace {

constexpr int PINNED = -1;

struct Block {
  size_t size;
  int device;  // Host memory has PINNED here.
};

// The map is never destroyed, because torch still frees memory while the process exits.
std::map<const void*, Block>& blocks() {
  static auto* by_start = new std::map<const void*, Block>;
  return *by_start;
}

const Block* block_containing(const void* address) {
  const auto after = blocks().upper_bound(address);
  if (after == blocks().begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  return address < static_cast<const char*>(start) + block.size ? &block : nullptr;
}

cudaMemoryType memory_type(const void* address) {
  const Block* block = block_containing(address);
  if (!block) return cudaMemoryTypeUnregistered;
  return block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
}

std::atomic<int64_t> registered_bytes, pin_limit{NO_LIMIT};

bool may_pin(size_t size) { return pin_limit == NO_LIMIT || registered_bytes + int64_t(size) <= pin_limit; }

// A kernel comes after the copies before it. Those to other blocks stay late, for the host to trip over.
void deliver_late_copies_to(const void* address) {
  const Block* block = block_containing(address);
  const auto is_due = [&](const LateCopy& copy) { return block_containing(copy.to) == block; };
  for (const LateCopy& copy : late_copies()) {
    if (is_due(copy)) memcpy(copy.to, copy.content.data(), copy.content.size());
  }
  std::erase_if(late_copies(), is_due);
}

// mmap refuses a size of zero.
size_t mapped_size(const Block& block) { return std::max<size_t>(block.size, 1); }

// Only the pages that are written cost anything, so a card can be larger than the host's memory.
cudaError_t map_block(void** address, const Block& block) {
  constexpr int FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, mapped_size(block), PROT_READ | PROT_WRITE, FLAGS, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  blocks()[*address] = block;
  return cudaSuccess;
}

bool take_from_card(const Block& block) {
  has_context[block.device] = true;
  ++counters[MALLOCS];
  const int card = card_of(block.device);
  if (frame.refusing || block.size > static_cast<size_t>(free_bytes(card))) return false;
  own_bytes(card) += block.size;
  return true;
}

void return_to_card(const Block& block) {
  ++counters[FREES];
  own_bytes(card_of(block.device)) -= block.size;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  if (sticky_error) return sticky_error;
  std::lock_guard lock(memory_mutex);
  const Block block{size, current_device};
  return take_from_card(block) ? map_block(address, block) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* address) {
  if (sticky_error) return sticky_error;
  std::lock_guard lock(memory_mutex);
  const auto found = blocks().extract(address);
  if (!found) return cudaSuccess;
  const Block& block = found.mapped();
  deliver_late_copies();  // One of them may be bound for this block.
  munmap(address, mapped_size(block));
  if (block.device != PINNED) return_to_card(block);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  if (sticky_error) return sticky_error;
  std::lock_guard lock(memory_mutex);
  return may_pin(size) ? map_block(address, {size, PINNED}) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  std::lock_guard lock(memory_mutex);
  if (block_containing(address)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  if (!may_pin(size)) return fail(cudaErrorMemoryAllocation);
  blocks()[address] = {size, PINNED};
  registered_bytes += size;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  std::lock_guard lock(memory_mutex);
  const auto found = blocks().extract(address);
  if (!found) return fail(cudaErrorHostMemoryNotRegistered);
  registered_bytes -= found.mapped().size;
  return deliver_late_copies();
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (sticky_error) return sticky_error;
  std::lock_guard lock(memory_mutex);
  const int card = card_of(current_device);
  *free = free_bytes(card);
  *total = card_at(card).total;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  std::lock_guard lock(memory_mutex);
  const cudaMemoryType type = memory_type(address);
  *attributes = {
      .type = type,
      .device = type == cudaMemoryTypeDevice ? block_containing(address)->device : 0,
      .devicePointer = const_cast<void*>(address),
      .hostPointer = const_cast<void*>(address),
  };
  return cudaSuccess;
}

// The rest serves expandable segments. A range of addresses is usable at once and takes nothing from the
// card. A handle takes from the card, and has no memory behind it.

int cuMemAddressReserve(void** address, size_t size) {
  std::lock_guard lock(memory_mutex);
  return map_block(address, {size, current_device});
}

int cuMemAddressFree(void* address, size_t size) {
  std::lock_guard lock(memory_mutex);
  blocks().erase(address);
  return munmap(address, size);
}

int cuMemCreate(Block** handle, size_t size) {
  std::lock_guard lock(memory_mutex);
  const Block block{size, current_device};
  if (!take_from_card(block)) return DRIVER_OUT_OF_MEMORY;
  *handle = new Block(block);
  return DRIVER_SUCCESS;
}

int cuMemRelease(Block* handle) {
  std::lock_guard lock(memory_mutex);
  return_to_card(*handle);
  delete handle;
  return DRIVER_SUCCESS;
}

int cuMemUnmap(void* address, size_t size) { return madvise(address, size, MADV_DONTNEED); }

}  // extern "C"

SUCCEEDS(cuMemMap);
SUCCEEDS(cuMemSetAccess);
