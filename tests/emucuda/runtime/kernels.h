// Kernel launches, and the libraries that compute. None of them computes anything: each only leaves a note in
// the running operator's frame.
#pragma once
#include "state.h"
#include "stubs.h"

namespace {

cudaError_t launch() {
  ++counters[LAUNCHES];
  frame.launched = frame.inside;
  if (frame.inside) return cudaSuccess;
  fputs("emucuda: a kernel was launched outside of the operators that are emulated\n", stderr);
  return fail(cudaErrorNotSupported);
}

int give_up_in_library() {
  constexpr int LIBRARY_ERROR = 1;
  give_up();
  return LIBRARY_ERROR;
}

}  // namespace

#define LAUNCHES_KERNEL(name) STUB(name, launch())
#define GIVES_UP(name) STUB(name, give_up_in_library())

// Torch's compiled kernels are launched through the runtime.

extern "C" cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
  return cudaSuccess;
}

extern "C" cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                              size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

CREATES_HANDLE(__cudaGetKernel);
SUCCEEDS(__cudaPushCallConfiguration);
SUCCEEDS(__cudaPopCallConfiguration);
SUCCEEDS(cudaFuncSetAttribute);
LAUNCHES_KERNEL(__cudaLaunchKernel);
LAUNCHES_KERNEL(cudaLaunchKernel);
LAUNCHES_KERNEL(cudaLaunchKernelExC);

// Torch compiles its rarer kernels with NVRTC on first use, and launches those through the driver.

extern "C" int nvrtcVersion(int* major, int* minor) {
  *major = CUDART_VERSION / 1000;
  *minor = 0;
  return 0;
}

extern "C" int nvrtcGetCUBINSize(void*, size_t* size) {
  *size = 1;
  return 0;
}

extern "C" int nvrtcGetPTXSize(void* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }

CREATES_HANDLE(nvrtcCreateProgram);
SUCCEEDS(nvrtcCompileProgram);
SUCCEEDS(nvrtcDestroyProgram);
SUCCEEDS(nvrtcGetCUBIN);
SUCCEEDS(nvrtcGetPTX);
SUCCEEDS(nvrtcGetProgramLog);
SUCCEEDS(nvrtcGetProgramLogSize);
CREATES_HANDLE(cuModuleLoadData);
CREATES_HANDLE(cuModuleGetFunction);
LAUNCHES_KERNEL(cuLaunchKernel);

// In cuBLAS, products count as launches. Solvers give up, since torch reads their results on the host.

extern "C" int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                              int* algorithms_found) {
  *algorithms_found = 1;
  return 0;
}

#define CUBLAS_FOR_TYPE(T)                        \
  LAUNCHES_KERNEL(cublas##T##dot_v2);             \
  LAUNCHES_KERNEL(cublas##T##dotc_v2);            \
  LAUNCHES_KERNEL(cublas##T##dotu_v2);            \
  LAUNCHES_KERNEL(cublas##T##gemm_v2);            \
  LAUNCHES_KERNEL(cublas##T##gemmStridedBatched); \
  LAUNCHES_KERNEL(cublas##T##gemv_v2);            \
  GIVES_UP(cublas##T##gelsBatched);               \
  GIVES_UP(cublas##T##geqrfBatched);              \
  GIVES_UP(cublas##T##getrfBatched);              \
  GIVES_UP(cublas##T##getrsBatched);              \
  GIVES_UP(cublas##T##trsm_v2);                   \
  GIVES_UP(cublas##T##trsmBatched)

CUBLAS_FOR_TYPE(S);
CUBLAS_FOR_TYPE(D);
CUBLAS_FOR_TYPE(C);
CUBLAS_FOR_TYPE(Z);
LAUNCHES_KERNEL(cublasDotEx);
LAUNCHES_KERNEL(cublasGemmEx);
LAUNCHES_KERNEL(cublasGemmStridedBatchedEx);
LAUNCHES_KERNEL(cublasLtMatmul);
LAUNCHES_KERNEL(cublasSgemmEx);
CREATES_HANDLE(cublasCreate_v2);
SUCCEEDS(cublasDestroy_v2);
SUCCEEDS(cublasGetMathMode);
SUCCEEDS(cublasGetPointerMode_v2);
SUCCEEDS(cublasSetMathMode);
SUCCEEDS(cublasSetPointerMode_v2);
SUCCEEDS(cublasSetSmCountTarget);
SUCCEEDS(cublasSetStream_v2);
SUCCEEDS(cublasSetWorkspace_v2);

// The other libraries never start.

GIVES_UP(cudnnCreate);
GIVES_UP(cufftCreate);
GIVES_UP(cusolverDnCreate);
GIVES_UP(cusparseCreate);
