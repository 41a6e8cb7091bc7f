/* A launch copies its arguments at once, so this needs no staging buffer and no wait for one. */
#include "kernels/cuda/common/threads.cuh"

static __global__ void set_variables(const __grid_constant__ VariableTable table, Variables *to) {
    to[threadIdx.x] = table.of[threadIdx.x];
}

extern "C" void launch_set_variables(cudaStream_t stream, const VariableTable *table, int count,
                                     Variables *to) {
    LAUNCH(set_variables, 1, (unsigned)count, 0, stream, *table, to);
}
