/* Finds the fastest of several ways to do the same work on the compute stream, by timing each. */
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device.h"

enum { MAX_CANDIDATES = 8 };

typedef struct {
    Device *device;
    cudaStream_t stream;
    Event *began[MAX_CANDIDATES], *ended[MAX_CANDIDATES];
    Event *queued; /* the end of another stream's work */
} Autotuner;

/* Queues the work once, in way number `candidate`, or clears `able` if that way cannot do it. */
typedef Status (*Attempt)(void *context, int candidate, bool *able);

/* After a failure too, it must be closed. */
Status autotune_open(Autotuner *tuner, Device *device, cudaStream_t stream);
void autotune_close(Autotuner *tuner);

/* Does the work several times in each way, with no collective beside it, and waits for the stream
 * once. The earlier candidate wins a tie, and candidate 0 wins if none is able. */
Status autotune_choose(Autotuner *tuner, int candidates, Attempt attempt, void *context,
                       int *winner);
