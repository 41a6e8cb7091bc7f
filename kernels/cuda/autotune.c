#include "kernels/cuda/autotune.h"

#include <math.h>

#include "kernels/cuda/runtime.h"

enum { TIMED_ATTEMPTS = 3 };

Status autotune_open(Autotuner *tuner, Device *device, cudaStream_t stream) {
    *tuner = (Autotuner){.device = device, .stream = stream};
    for (int i = 0; i < MAX_CANDIDATES; i++) {
        TRY(cuda_event_create(device, true, &tuner->began[i]));
        TRY(cuda_event_create(device, true, &tuner->ended[i]));
    }
    return cuda_event_create(device, false, &tuner->queued);
}

void autotune_close(Autotuner *tuner) {
    if (tuner->queued)
        (void)cudaEventDestroy((cudaEvent_t)tuner->queued);
    for (int i = 0; i < MAX_CANDIDATES && tuner->began[i]; i++) {
        (void)cudaEventDestroy((cudaEvent_t)tuner->began[i]);
        if (tuner->ended[i])
            (void)cudaEventDestroy((cudaEvent_t)tuner->ended[i]);
    }
}

static Status mark(const Autotuner *tuner, Event *event) {
    return cuda_status(cudaEventRecord((cudaEvent_t)event, tuner->stream), "cudaEventRecord");
}

/* Collectives take multiprocessors and bandwidth from whichever candidate they happen to meet.
 * Those queued so far end first, and the host queues no more until autotuning is over. Every rank
 * has queued them or will without this one's help, so the wait cannot deadlock. That holds for a
 * pipeline's pending sends and receives too, whose order allows each of them to block. */
static Status wait_for_collectives(const Autotuner *tuner) {
    cudaEvent_t queued = (cudaEvent_t)tuner->queued;
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) {
        if (!stream_communicates(stream))
            continue;
        TRY(cuda_status(cudaEventRecord(queued, cuda_device(tuner->device)->streams[stream]),
                        "cudaEventRecord"));
        TRY(cuda_status(cudaStreamWaitEvent(tuner->stream, queued, cudaEventWaitDefault),
                        "cudaStreamWaitEvent"));
    }
    return OK;
}

Status autotune_choose(Autotuner *tuner, int candidates, Attempt attempt, void *context,
                       int *winner) {
    bool able[MAX_CANDIDATES];
    TRY(wait_for_collectives(tuner));
    for (int i = 0; i < candidates; i++) {
        able[i] = true;
        TRY(attempt(context, i, &able[i])); /* untimed: it loads the kernel and fills the cache */
        TRY(mark(tuner, tuner->began[i]));
        for (int round = 0; round < TIMED_ATTEMPTS && able[i]; round++)
            TRY(attempt(context, i, &able[i]));
        TRY(mark(tuner, tuner->ended[i]));
    }
    TRY(device_wait_event(tuner->device, tuner->ended[candidates - 1]));

    *winner = 0;
    double least = INFINITY;
    for (int i = 0; i < candidates; i++) {
        double seconds = cuda_event_seconds(tuner->device, tuner->began[i], tuner->ended[i]);
        if (able[i] && seconds < least)
            least = seconds, *winner = i;
    }
    return device_check(tuner->device);
}
