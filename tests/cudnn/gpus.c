#include "tests/cudnn/gpus.h"

#include <stdio.h>

const Gpu GPUS[GPU_COUNT] = {
    {80, "A100-SXM4-80GB", 108, 32, 2048, 163, 40, 80, 1410, 1593},
    {86, "A10", 72, 16, 1536, 99, 6, 24, 1695, 6251},
    {89, "L40S", 142, 24, 1536, 99, 96, 48, 2520, 9001},
    {90, "H100 80GB HBM3", 132, 32, 2048, 227, 50, 80, 1980, 2619},
    {100, "B200", 148, 32, 2048, 227, 126, 180, 1965, 3996},
    {120, "GeForce RTX 5090", 170, 24, 1536, 99, 96, 32, 2407, 14001},
};

const Gpu *gpu_find(int sm_version) {
    for (const Gpu *gpu = GPUS; gpu < GPUS + GPU_COUNT; gpu++)
        if (gpu->sm_version == sm_version)
            return gpu;
    return NULL;
}

/* cuDNN requires every one of these fields. */
Status gpu_open_cudnn(const Gpu *gpu, Cudnn **cudnn) {
    char json[1024];
    snprintf(json, sizeof json,
             "{\"deviceName\":\"NVIDIA %s\",\"deviceVer\":%d,\"driverVer\":13000,"
             "\"cudaDeviceId\":0,\"pciDeviceId\":0,\"isTccDriver\":0,\"supportCoopLaunch\":1,"
             "\"multiProcessorCount\":%d,\"warpSize\":32,\"maxCtasPerSM\":%d,"
             "\"maxThreadsPerSM\":%d,\"maxThreadsPerBlock\":1024,\"maxBlockSize\":[1024,1024,64],"
             "\"maxGridSize\":[2147483647,65535,65535],\"regsPerBlock\":65536,"
             "\"maxRegistersPerSM\":65536,\"maxSharedMemoryPerBlock\":49152,"
             "\"maxSharedMemoryPerBlockOptin\":%lld,\"reservedSharedMemoryPerBlock\":1024,"
             "\"l2CacheSize\":%lld,\"totalGlobalMem\":%lld,\"smClockRateKHz\":%d,"
             "\"memClockRateKHz\":%d}",
             gpu->name, 10 * gpu->sm_version, gpu->multiprocessors, gpu->blocks_per_multiprocessor,
             gpu->threads_per_multiprocessor, (long long)gpu->shared_kib << 10,
             (long long)gpu->l2_mib << 20, (long long)gpu->memory_gib << 30, 1000 * gpu->clock_mhz,
             1000 * gpu->memory_clock_mhz);
    return cudnn_open(&(CudnnTarget){.sm_version = gpu->sm_version, .description = json}, cudnn);
}
