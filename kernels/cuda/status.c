#include "kernels/cuda/status.h"

Status cuda_status(cudaError_t error, const char *what) {
    if (error == cudaSuccess)
        return OK;
    (void)cudaGetLastError(); /* or the next launch would be blamed for it */
    return fail(ERROR_DEVICE, "%s: %s (CUDA error %d)", what, cudaGetErrorString(error),
                (int)error);
}
