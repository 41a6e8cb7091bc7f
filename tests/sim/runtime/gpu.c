/* The pretend GPUs and their properties. */
#include "tests/sim/core/counters.h"
#include "tests/sim/core/settings.h"
#include "tests/sim/core/streams.h"
#include "tests/sim/runtime/runtime.h"

static const struct cudaDeviceProp PROPERTIES = {
    .name = "Simulated GPU (runs on the CPU)",
    .multiProcessorCount = SIM_MULTIPROCESSORS,
    .warpSize = 32,
    .maxThreadsPerBlock = SIM_MAX_BLOCK_THREADS,
    .maxThreadsPerMultiProcessor = 2 * SIM_MAX_BLOCK_THREADS,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {SIM_MAX_BLOCK_THREADS, SIM_MAX_BLOCK_THREADS, SIM_MAX_BLOCK_DEPTH},
    .maxGridSize = {SIM_MAX_GRID_WIDTH, SIM_MAX_GRID_HEIGHT, SIM_MAX_GRID_HEIGHT},
    .sharedMemPerBlock = SIM_SHARED_BYTES,
    .sharedMemPerBlockOptin = SIM_OPT_IN_SHARED_BYTES,
    .sharedMemPerMultiprocessor = SIM_OPT_IN_SHARED_BYTES + 1024,
    .regsPerBlock = 65536,
    .concurrentKernels = 1,
    .asyncEngineCount = 2,
    .unifiedAddressing = 1,
    .streamPrioritiesSupported = 1,
};

static cudaError_t check_device(const char *function, int device) {
    if (device < 0 || device >= sim_settings.devices)
        return sim_runtime_refuse(cudaErrorInvalidDevice, "%s: no device %d", function, device);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    SIM_RUNTIME_CALL();
    *count = sim_settings.devices;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    SIM_RUNTIME_CALL();
    cudaError_t error = check_device(__func__, device);
    if (error)
        return error;
    if (device != sim_device && sim_counters.device_bytes > 0)
        sim_fatal("cudaSetDevice: memory on two GPUs in one process is not modelled");
    sim_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    SIM_RUNTIME_CALL();
    *device = sim_device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    SIM_RUNTIME_CALL();
    *prop = PROPERTIES;
    prop->major = sim_settings.sm_version / 10;
    prop->minor = sim_settings.sm_version % 10;
    prop->totalGlobalMem = sim_settings.memory_bytes;
    prop->pciBusID = device;
    return check_device(__func__, device);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device) {
    SIM_RUNTIME_CALL();
    switch (attr) {
    case cudaDevAttrComputeCapabilityMajor: *value = sim_settings.sm_version / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = sim_settings.sm_version % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = PROPERTIES.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = PROPERTIES.warpSize; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = PROPERTIES.maxThreadsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = SIM_SHARED_BYTES; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = SIM_OPT_IN_SHARED_BYTES; break;
    default: sim_fatal("%s: attribute %d is not modelled", __func__, attr);
    }
    return check_device(__func__, device);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    SIM_RUNTIME_CALL();
    if (leastPriority)
        *leastPriority = 0;
    if (greatestPriority)
        *greatestPriority = -5;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    SIM_RUNTIME_CALL();
    sim_counters.device_synchronizations++;
    return sim_runtime_result(sim_streams_finish(__func__));
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    SIM_LIBRARY_CALL(cudaErrorUnknown);
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    SIM_LIBRARY_CALL(cudaErrorUnknown);
    *runtimeVersion = CUDART_VERSION;
    return cudaSuccess;
}
