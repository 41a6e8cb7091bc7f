#include "kernels/cuda/profiler.h"

#include <cuda_profiler_api.h>
#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include "base/log.h"
#include "kernels/cuda/status.h"

void cuda_range_begin(const char *name) {
    nvtxRangePushA(name);
}

void cuda_range_end(void) {
    nvtxRangePop();
}

/* A profiler that refuses does not cost the run. An error of the GPU's own shows again later. */
void cuda_capture(Device *device, bool on) {
    if (!device_begin_call(device))
        return;
    if (cuda_status(on ? cudaProfilerStart() : cudaProfilerStop(), "marking the capture") != OK)
        log_warning("%s", error_message());
    device_end_call(device, OK);
}
