/* The CUDA runtime's errors as a Status. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

/* OK, or ERROR_DEVICE with a message that begins with `what`. */
Status cuda_status(cudaError_t error, const char *what);
