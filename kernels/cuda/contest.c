#include "kernels/cuda/contest.h"

#include <math.h>

#include "kernels/cuda/runtime.h"

enum { TIMED_ATTEMPTS = 3 };

Status contest_open(Contest *contest, Device *device, cudaStream_t stream) {
    *contest = (Contest){.device = device, .stream = stream};
    for (int i = 0; i < MAX_ENTRANTS; i++) {
        TRY(cuda_event_create(device, true, &contest->began[i]));
        TRY(cuda_event_create(device, true, &contest->ended[i]));
    }
    return cuda_event_create(device, false, &contest->queued);
}

void contest_close(Contest *contest) {
    if (contest->queued)
        (void)cudaEventDestroy((cudaEvent_t)contest->queued);
    for (int i = 0; i < MAX_ENTRANTS && contest->began[i]; i++) {
        (void)cudaEventDestroy((cudaEvent_t)contest->began[i]);
        if (contest->ended[i])
            (void)cudaEventDestroy((cudaEvent_t)contest->ended[i]);
    }
}

static Status mark(const Contest *contest, Event *event) {
    return cuda_status(cudaEventRecord((cudaEvent_t)event, contest->stream), "cudaEventRecord");
}

/* Collectives take multiprocessors and bandwidth from whichever entrant they happen to meet. Those
 * queued so far end first, and the host queues no more until the contest is over. Every rank has
 * queued them or will without this one's help, so the wait cannot deadlock. */
static Status wait_for_collectives(const Contest *contest) {
    cudaEvent_t queued = (cudaEvent_t)contest->queued;
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) {
        if (!stream_communicates(stream))
            continue;
        TRY(cuda_status(cudaEventRecord(queued, cuda_device(contest->device)->streams[stream]),
                        "cudaEventRecord"));
        TRY(cuda_status(cudaStreamWaitEvent(contest->stream, queued, cudaEventWaitDefault),
                        "cudaStreamWaitEvent"));
    }
    return OK;
}

Status contest_hold(Contest *contest, int entrants, Attempt attempt, void *context, int *winner) {
    bool able[MAX_ENTRANTS];
    TRY(wait_for_collectives(contest));
    for (int i = 0; i < entrants; i++) {
        able[i] = true;
        TRY(attempt(context, i, &able[i])); /* untimed: it loads the kernel and fills the cache */
        TRY(mark(contest, contest->began[i]));
        for (int round = 0; round < TIMED_ATTEMPTS && able[i]; round++)
            TRY(attempt(context, i, &able[i]));
        TRY(mark(contest, contest->ended[i]));
    }
    TRY(device_wait_event(contest->device, contest->ended[entrants - 1]));

    *winner = 0;
    double least = INFINITY;
    for (int i = 0; i < entrants; i++) {
        double seconds = cuda_event_seconds(contest->device, contest->began[i], contest->ended[i]);
        if (able[i] && seconds < least)
            least = seconds, *winner = i;
    }
    return device_check(contest->device);
}
