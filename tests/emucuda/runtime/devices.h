// Which devices there are, and what they say about themselves. They have the limits of an A100.
#pragma once
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "cards.h"
#include "state.h"
#include "stubs.h"

namespace {

constexpr int KIB = 1024;

// These are the properties that all cards have in common.
constexpr cudaDeviceProp MODEL = {
    .sharedMemPerBlock = 48 * KIB,
    .regsPerBlock = 65536,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {0x7fffffff, 65535, 65535},
    .major = 8,
    .minor = 0,
    .multiProcessorCount = 108,
    .unifiedAddressing = 1,
    .l2CacheSize = 40 * KIB * KIB,
    .maxThreadsPerMultiProcessor = 2048,
    .sharedMemPerMultiprocessor = 164 * KIB,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlockOptin = 163 * KIB,
    .maxBlocksPerMultiProcessor = 32,
};

int attribute_value(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return MODEL.major;
    case cudaDevAttrL2CacheSize: return MODEL.l2CacheSize;
    case cudaDevAttrMaxGridDimX: return MODEL.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock: return MODEL.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MODEL.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return MODEL.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxThreadsPerBlock: return MODEL.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return MODEL.maxThreadsPerMultiProcessor;
    case cudaDevAttrMultiProcessorCount: return MODEL.multiProcessorCount;
    case cudaDevAttrWarpSize: return MODEL.warpSize;
    default: return 0;
  }
}

// The operators library links to torch, so it cannot be preloaded into programs that never import torch.
void load_operators_once() {
  static std::atomic<bool> tried;
  if (tried.exchange(true)) return;
  const bool torch_is_loaded = dlopen("libtorch_cuda.so", RTLD_NOLOAD | RTLD_LAZY);
  if (torch_is_loaded && !dlopen(getenv("EMULATED_CUDA_OPERATORS"), RTLD_NOW)) crash(dlerror());
}

int unsupported_driver_function() { return DRIVER_NOT_SUPPORTED; }

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_cards().size();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= std::ssize(visible_cards())) return fail(cudaErrorInvalidDevice);
  current_device = device;
  has_context[device] = true;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  // Torch asks this as it starts CUDA, before any operator has run there.
  load_operators_once();
  const int card = card_of(device);
  *properties = MODEL;
  strcpy(properties->name, DEVICE_NAME);
  properties->totalGlobalMem = card_at(card).total;
  // NVML finds the card by either of these.
  properties->pciBusID = card;
  properties->uuid.bytes[15] = card + 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_value(attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
cudaError_t cudaPeekAtLastError() { return sticky_error ? sticky_error.load() : last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

// Torch looks up many driver functions that it may never call, so a missing one fails only when called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(&unsupported_driver_function);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return DRIVER_SUCCESS;
}

int cuDeviceGetAttribute(int* value) {
  *value = 0;
  return DRIVER_SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context[device];
  return DRIVER_SUCCESS;
}

int cuGetErrorString(int, const char** text) {
  *text = "not supported by emucuda";
  return DRIVER_SUCCESS;
}

}  // extern "C"

CREATES_HANDLE(cuCtxGetCurrent);
SUCCEEDS(cuLogsRegisterCallback);
SUCCEEDS(cuLogsUnregisterCallback);

// To libraries that ask the driver themselves, there is no device.
STUB(cuInit, DRIVER_NO_DEVICE);
STUB(cuGetExportTable, DRIVER_NO_DEVICE);
