// Stands in for the CUDA runtime, the driver, cuBLAS, NVRTC and NVML. It is preloaded, so torch finds these
// functions before NVIDIA's. Kernels do nothing here: the operators library computes their values.
//
// The headers hold definitions, and only this file compiles them. Functions that NVIDIA's runtime header does
// not declare leave out the trailing parameters that they ignore, which C linkage allows.
#include "controls.h"
#include "copies.h"
#include "devices.h"
#include "kernels.h"
#include "memory.h"
#include "nvml.h"
#include "streams.h"
