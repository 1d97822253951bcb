// NVML, which reports on the cards and their processes. A card's handle is its index plus one.
#pragma once
#include <cstddef>
#include <cstring>

#include "cards.h"
#include "state.h"
#include "stubs.h"

namespace {

enum NvmlResult {
  NVML_SUCCESS = 0,
  NVML_INVALID_ARGUMENT = 2,
  NVML_NOT_SUPPORTED = 3,
  NVML_NOT_FOUND = 6,
  NVML_INSUFFICIENT_SIZE = 7,
};

struct NvmlMemory {
  int64_t total;
  int64_t free;
  int64_t used;
};

struct NvmlProcess {
  pid_t pid;
  int64_t bytes;
  // The first version of the call ends an entry here. These values say that the card is not partitioned.
  unsigned gpu_instance = ~0u;
  unsigned compute_instance = ~0u;
};

int card_from(long handle) { return handle - 1; }

int list_processes(long handle, unsigned* count, char* entries, size_t entry_size) {
  std::lock_guard lock(memory_mutex);
  const std::vector<Usage> users = users_of(card_from(handle));
  const bool fits = users.size() <= *count;
  *count = users.size();
  if (!fits) return NVML_INSUFFICIENT_SIZE;
  for (const Usage& user : users) {
    const NvmlProcess entry{user.pid, user.bytes};
    memcpy(entries, &entry, entry_size);
    entries += entry_size;
  }
  return NVML_SUCCESS;
}

}  // namespace

extern "C" {

const char* nvmlErrorString(int) { return "refused by emucuda"; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installed_cards();
  return NVML_SUCCESS;
}

int nvmlDeviceGetName(long, char* name, unsigned size) {
  snprintf(name, size, "%s", DEVICE_NAME);
  return NVML_SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char* uuid, unsigned size) {
  snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012lx", handle);
  return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned card, long* handle) {
  *handle = card + 1;
  return card < static_cast<unsigned>(installed_cards()) ? NVML_SUCCESS : NVML_INVALID_ARGUMENT;
}

// The address reads "domain:bus:device.function", and a card's bus is its index.
int nvmlDeviceGetHandleByPciBusId_v2(const char* address, long* handle) {
  const char* bus = strchr(address, ':') + 1;
  return nvmlDeviceGetHandleByIndex_v2(strtol(bus, nullptr, 16), handle);
}

int nvmlDeviceGetHandleByUUID(const char* uuid, long* handle) {
  for (*handle = 1; *handle <= installed_cards(); ++*handle) {
    char candidate[96];
    nvmlDeviceGetUUID(*handle, candidate, sizeof candidate);
    if (strcmp(candidate, uuid) == 0) return NVML_SUCCESS;
  }
  return NVML_NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(long handle, NvmlMemory* memory) {
  std::lock_guard lock(memory_mutex);
  memory->total = card_at(card_from(handle)).total;
  memory->free = free_bytes(card_from(handle));
  memory->used = memory->total - memory->free;
  return NVML_SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned* count, char* entries) {
  return list_processes(handle, count, entries, offsetof(NvmlProcess, gpu_instance));
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned* count, char* entries) {
  return list_processes(handle, count, entries, sizeof(NvmlProcess));
}

}  // extern "C"

SUCCEEDS(nvmlInit_v2);
SUCCEEDS(nvmlInitWithFlags);
SUCCEEDS(nvmlShutdown);
STUB(nvmlDeviceGetGpuFabricInfoV, NVML_NOT_SUPPORTED);
STUB(nvmlDeviceGetNvLinkRemoteDeviceType, NVML_NOT_SUPPORTED);
STUB(nvmlDeviceGetNvLinkRemotePciInfo_v2, NVML_NOT_SUPPORTED);
