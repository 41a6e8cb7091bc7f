/* One GPU of each architecture, for which cuDNN builds plans although none is present. */
#pragma once

#include "kernels/cuda/attention/cudnn_attention.h"

typedef struct {
    int sm_version;
    const char *name;
    int multiprocessors, blocks_per_multiprocessor, threads_per_multiprocessor;
    int shared_kib, l2_mib, memory_gib, clock_mhz, memory_clock_mhz;
} Gpu;

enum { GPU_COUNT = 6 };

extern const Gpu GPUS[GPU_COUNT];

/* NULL if there is none of that architecture. */
const Gpu *gpu_find(int sm_version);
Status gpu_open_cudnn(const Gpu *gpu, Cudnn **cudnn);
