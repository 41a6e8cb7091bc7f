/* Finds the fastest of several ways to do the same work on the compute stream, by timing each. */
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device.h"

enum { MAX_ENTRANTS = 8 };

typedef struct {
    Device *device;
    cudaStream_t stream;
    Event *began[MAX_ENTRANTS], *ended[MAX_ENTRANTS];
    Event *queued; /* the end of another stream's work */
} Contest;

/* Queues the work once, in way number `entrant`, or clears `able` if that way cannot do it. */
typedef Status (*Attempt)(void *context, int entrant, bool *able);

/* After a failure too, it must be closed. */
Status contest_open(Contest *contest, Device *device, cudaStream_t stream);
void contest_close(Contest *contest);

/* Does the work several times in each way, with no collective beside it, and waits for the stream
 * once. The earlier entrant wins a tie, and entrant 0 wins if none is able. */
Status contest_hold(Contest *contest, int entrants, Attempt attempt, void *context, int *winner);
