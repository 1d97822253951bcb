// Streams and events. Work is done when it is launched, so a stream is only a handle, and an event is only
// the time at which it was recorded.
#pragma once
#include <chrono>

#include "late_copies.h"
#include "stubs.h"

// CUDA's header leaves this type undefined, and calls a pointer to it `cudaEvent_t`.
struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  event->recorded = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return cudaSuccess;
}

// A query answers that the work is done, so the late copies must have arrived.
cudaError_t cudaStreamQuery(cudaStream_t) { return deliver_late_copies(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return deliver_late_copies(); }

cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }

}  // extern "C"

CREATES_HANDLE(cudaStreamCreate);
CREATES_HANDLE(cudaStreamCreateWithFlags);
CREATES_HANDLE(cudaStreamCreateWithPriority);
SUCCEEDS(cudaStreamDestroy);
SUCCEEDS(cudaStreamWaitEvent);
SUCCEEDS(cudaThreadExchangeStreamCaptureMode);
