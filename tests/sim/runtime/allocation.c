/* Allocating and freeing device and pinned memory. */
#include "tests/sim/core/counters.h"
#include "tests/sim/core/memory.h"
#include "tests/sim/core/settings.h"
#include "tests/sim/core/streams.h"
#include "tests/sim/runtime/runtime.h"

static cudaError_t allocate(SimMemoryKind kind, void **pointer, size_t bytes) {
    *pointer = bytes ? sim_memory_allocate(kind, bytes) : NULL;
    return sim_runtime_result(bytes && !*pointer ? cudaErrorMemoryAllocation : cudaSuccess);
}

/* As on a GPU, freeing waits for all queued work. */
static cudaError_t release(const char *function, SimMemoryKind kind, void *pointer) {
    if (!pointer)
        return cudaSuccess;
    sim_counters.device_synchronizations++;
    cudaError_t error = sim_streams_finish(function);
    /* A planted host pointer must be caught where it is used, not here. */
    if (sim_settings.host_pointer.function[0])
        kind = sim_memory_kind(pointer);
    if (!error && !sim_memory_free(kind, pointer))
        error = sim_refuse(cudaErrorInvalidValue, "%s: %p is not such an allocation", function,
                           pointer);
    return sim_runtime_result(error);
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    SIM_RUNTIME_CALL();
    bool misplaced = sim_fault_gives_host_pointer(__func__);
    return allocate(misplaced ? SIM_MEMORY_PINNED : SIM_MEMORY_DEVICE, devPtr, size);
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    SIM_RUNTIME_CALL();
    return allocate(SIM_MEMORY_PINNED, ptr, size);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned int flags) {
    SIM_RUNTIME_CALL();
    if (flags & ~(cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined))
        return sim_runtime_refuse(cudaErrorInvalidValue, "%s: unknown flags", __func__);
    return allocate(SIM_MEMORY_PINNED, pHost, size);
}

cudaError_t cudaFree(void *devPtr) {
    SIM_RUNTIME_CALL();
    return release(__func__, SIM_MEMORY_DEVICE, devPtr);
}

cudaError_t cudaFreeHost(void *ptr) {
    SIM_RUNTIME_CALL();
    return release(__func__, SIM_MEMORY_PINNED, ptr);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    SIM_RUNTIME_CALL();
    *total = sim_settings.memory_bytes;
    *free = sim_settings.memory_bytes - sim_counters.device_bytes - sim_counters.graph_bytes;
    return cudaSuccess;
}
