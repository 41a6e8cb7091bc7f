#include "engine/train/pipeline/playback.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "engine/train/pipeline/actions.h"

/* Buffers that are used in rotation. Each has the time at which it was last filled or emptied. */
typedef struct {
    double *times;
    int count, written, read;
} Buffers;

static double *take(const Buffers *buffers, int *place) {
    double *time = &buffers->times[*place];
    *place = *place + 1 == buffers->count ? 0 : *place + 1;
    return time;
}

/* One direction on one rank. */
typedef struct {
    double stream_free;
    Buffers inputs, outputs;
} Link;

typedef struct {
    const Pipeline *pipeline;
    ComputeTimer timer;
    void *context;
    RankSeconds *ranks;
    Link *links; /* [ranks, DIRECTIONS] */
} Playback;

static Link *link_of(const Playback *playback, Compute compute) {
    return &playback->links[compute.rank * DIRECTIONS + (int)compute.direction];
}

/* Gives the time at which it has arrived. */
static double transfer(Link *from, Link *to, double made, double seconds) {
    double *buffer = take(&to->inputs, &to->inputs.written);
    double start = fmax(fmax(made, *buffer), fmax(from->stream_free, to->stream_free));
    return *buffer = from->stream_free = to->stream_free = start + seconds;
}

static void play(void *context, Compute compute) {
    Playback *playback = context;
    const Pipeline *pipeline = playback->pipeline;
    RankSeconds *rank = &playback->ranks[compute.rank];
    Link *link = link_of(playback, compute);
    ComputeSeconds seconds = playback->timer(playback->context, compute);
    double *input =
        compute_receives(pipeline, compute) ? take(&link->inputs, &link->inputs.read) : NULL;
    double *output =
        compute_sends(pipeline, compute) ? take(&link->outputs, &link->outputs.written) : NULL;
    rank->end = fmax(rank->end, fmax(input ? *input : 0, output ? *output : 0)) + seconds.compute;
    rank->busy += seconds.compute;
    if (input)
        *input = rank->end;
    if (output)
        *output = transfer(link, link_of(playback, compute_successor(pipeline, compute)), rank->end,
                           seconds.message);
}

static Buffers buffers_new(int count) {
    return (Buffers){.times = NEW(double, count), .count = count};
}

double playback_run(const Pipeline *pipeline, ComputeTimer timer, void *context,
                    RankSeconds *ranks) {
    int links = pipeline->ranks * DIRECTIONS;
    Playback playback = {pipeline, timer, context, ranks, NEW(Link, links)};
    for (int rank = 0; rank < pipeline->ranks; rank++) {
        ActionNeeds needs = actions_needs(pipeline, rank);
        ranks[rank] = (RankSeconds){0};
        for (int direction = 0; direction < DIRECTIONS; direction++)
            playback.links[rank * DIRECTIONS + direction] =
                (Link){.inputs = buffers_new(needs.inputs[direction]),
                       .outputs = buffers_new(needs.outputs[direction])};
    }
    compute_order_of_all(pipeline, play, &playback);
    double end = 0;
    for (int rank = 0; rank < pipeline->ranks; rank++)
        end = fmax(end, ranks[rank].end);
    for (int i = 0; i < links; i++) {
        free(playback.links[i].inputs.times);
        free(playback.links[i].outputs.times);
    }
    free(playback.links);
    return end;
}
