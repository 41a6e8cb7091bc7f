/* What the files of the CUDA runtime's double share: the pretend GPU's limits, and errors. */
#pragma once

#include "tests/sim/core/call.h"

/* Hopper's, but for the few multiprocessors, which make grid-stride loops go round. */
enum {
    SIM_MULTIPROCESSORS = 4,
    SIM_MAX_BLOCK_THREADS = 1024,
    SIM_MAX_BLOCK_DEPTH = 64,
    SIM_MAX_GRID_WIDTH = 0x7FFFFFFF,
    SIM_MAX_GRID_HEIGHT = 65535, /* and depth */
    SIM_SHARED_BYTES = 48 * 1024,
    SIM_OPT_IN_SHARED_BYTES = 227 * 1024,
};

/* Keeps `error`, unless it is success, for cudaGetLastError(), and returns it. The errors that
 * corrupt a real context stick. */
cudaError_t sim_runtime_result(cudaError_t error);

/* The error that a call of `function` fails with before it starts: planted, sticky, no GPU or
 * forbidden during a capture. */
cudaError_t sim_runtime_obstacle(const char *function);

/* Opens a runtime function. */
#define SIM_RUNTIME_CALL()                                                                         \
    SIM_ENTER();                                                                                   \
    cudaError_t obstacle = sim_runtime_obstacle(__func__);                                         \
    if (obstacle)                                                                                  \
    return obstacle

#define sim_runtime_refuse(error, ...) sim_runtime_result(sim_refuse(error, __VA_ARGS__))

/* Declares `stream` for a handle, or returns from the function. */
#define SIM_RUNTIME_STREAM(stream, handle)                                                         \
    SimStream *(stream) = sim_stream_find(handle);                                                 \
    if (!(stream))                                                                                 \
    return sim_runtime_refuse(cudaErrorInvalidResourceHandle, "%s: no such stream", __func__)
