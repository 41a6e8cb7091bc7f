#include "engine/train/pipeline/compute_order.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"

/* The nominal times. */
static const int TICKS[DIRECTIONS] = {[DIRECTION_FORWARD] = 1, [DIRECTION_BACKWARD] = 2};

static int stage_step(Compute compute) {
    return compute.direction == DIRECTION_FORWARD ? 1 : -1;
}

bool compute_receives(const Pipeline *pipeline, Compute compute) {
    int source = compute_stage(pipeline, compute) - stage_step(compute);
    return source >= 0 && source < pipeline_stages(pipeline);
}

bool compute_sends(const Pipeline *pipeline, Compute compute) {
    int stage = compute_stage(pipeline, compute);
    return compute.direction == DIRECTION_FORWARD ? stage + 1 < pipeline_stages(pipeline)
                                                  : stage > pipeline->lowest_backward;
}

Compute compute_successor(const Pipeline *pipeline, Compute compute) {
    int stage = compute_stage(pipeline, compute) + stage_step(compute);
    compute.rank = stage % pipeline->ranks;
    compute.chunk = stage / pipeline->ranks;
    return compute;
}

/* The remainder is spread over the groups, since a short one would leave ranks idle. A forward-only
 * order does end with a short group, so that its needs have a bound for any count. */
static int64_t group_size(const Pipeline *pipeline, int64_t first) {
    int64_t left = pipeline->micro_batches - first;
    if (pipeline->chunks == 1)
        return 1;
    if (pipeline_is_forward_only(pipeline) || left < pipeline->ranks)
        return min64(left, pipeline->ranks);
    return divide_up(left, left / pipeline->ranks);
}

int64_t compute_group_size(const Pipeline *pipeline) {
    return group_size(pipeline, 0);
}

/* A place among one direction's, which all ranks take in the same sequence. */
typedef struct {
    int64_t taken, micro_batch, group_first, group_end;
    int round; /* chunks that this group has been through */
} Place;

static void place_advance(const Pipeline *pipeline, Place *place) {
    place->taken++;
    if (++place->micro_batch < place->group_end)
        return;
    if (++place->round == pipeline->chunks) {
        place->round = 0;
        place->group_first = place->group_end;
        place->group_end += group_size(pipeline, place->group_first);
    }
    place->micro_batch = place->group_first;
}

/* A rank's order includes the backward passes of frozen stages, which are then left out. They keep
 * those stages from running ahead of the ones that train. */
typedef struct {
    int rank;
    int64_t warm_up;
    Place places[DIRECTIONS];
} Cursor;

/* With chunks, a rank runs one further ahead of the next, which gives each message time to go. */
static Cursor cursor_at_start(const Pipeline *pipeline, int rank) {
    int64_t group = compute_group_size(pipeline), later = pipeline->ranks - 1 - rank;
    int64_t warm_up = pipeline->chunks == 1 ? later : 2 * later + (pipeline->chunks - 1) * group;
    return (Cursor){.rank = rank,
                    .warm_up = pipeline_is_forward_only(pipeline) ? INT64_MAX : warm_up,
                    .places = {{.group_end = group}, {.group_end = group}}};
}

/* False at the end. */
static bool cursor_next(const Pipeline *pipeline, Cursor *cursor, Compute *next) {
    int64_t total = pipeline->micro_batches * pipeline->chunks;
    int64_t forward = cursor->places[DIRECTION_FORWARD].taken;
    int64_t backward = cursor->places[DIRECTION_BACKWARD].taken;
    if ((pipeline_is_forward_only(pipeline) ? forward : backward) == total)
        return false;
    bool goes_forward = forward < total && forward - backward <= cursor->warm_up;
    Direction direction = goes_forward ? DIRECTION_FORWARD : DIRECTION_BACKWARD;
    Place *place = &cursor->places[direction];
    *next = (Compute){.direction = direction,
                      .rank = cursor->rank,
                      .chunk = goes_forward ? place->round : pipeline->chunks - 1 - place->round,
                      .micro_batch = place->micro_batch};
    place_advance(pipeline, place);
    return true;
}

static bool is_run(const Pipeline *pipeline, Compute compute) {
    return compute.direction == DIRECTION_FORWARD || compute_goes_backward(pipeline, compute);
}

void compute_order_of_rank(const Pipeline *pipeline, int rank, ComputeVisitor visit,
                           void *context) {
    Cursor cursor = cursor_at_start(pipeline, rank);
    for (Compute compute; cursor_next(pipeline, &cursor, &compute);)
        if (is_run(pipeline, compute))
            visit(context, compute);
}

/* A rank in nominal time. It takes each direction's messages in the order in which they came. */
typedef struct {
    Cursor cursor;
    Compute compute;
    bool finished;
    int64_t ends; /* the tick at which `compute` does, or 0 until it has begun */
    int64_t messages[DIRECTIONS];
} Timed;

static void begin_if_ready(const Pipeline *pipeline, Timed *rank, int64_t tick) {
    if (rank->finished || rank->ends)
        return;
    Direction direction = rank->compute.direction;
    if (compute_receives(pipeline, rank->compute)) {
        if (rank->messages[direction] == 0)
            return;
        rank->messages[direction]--;
    }
    rank->ends = tick + TICKS[direction];
}

static void end_compute(const Pipeline *pipeline, Timed *ranks, Timed *rank) {
    Compute ended = rank->compute;
    int next_stage = compute_stage(pipeline, ended) + stage_step(ended);
    if (next_stage >= 0 && next_stage < pipeline_stages(pipeline))
        ranks[next_stage % pipeline->ranks].messages[ended.direction]++;
    rank->ends = 0;
    rank->finished = !cursor_next(pipeline, &rank->cursor, &rank->compute);
}

/* Of those that end together, forward passes come first, so that a rank asks for its next input
 * before a backward pass and not after it. Then even ranks come before odd ones, so that a message
 * waits for one other at most, and not for a chain as long as the pipeline. */
void compute_order_of_all(const Pipeline *pipeline, ComputeVisitor visit, void *context) {
    int count = pipeline->ranks, working = 0;
    Timed *ranks = NEW(Timed, count);
    for (int i = 0; i < count; i++) {
        ranks[i].cursor = cursor_at_start(pipeline, i);
        ranks[i].finished = !cursor_next(pipeline, &ranks[i].cursor, &ranks[i].compute);
        working += !ranks[i].finished;
    }
    for (int64_t tick = 0; working > 0;) {
        for (int i = 0; i < count; i++)
            begin_if_ready(pipeline, &ranks[i], tick);
        tick++;
        for (int turn = 0; turn < 2 * DIRECTIONS; turn++)
            for (int i = turn % 2; i < count; i += 2) {
                Timed *rank = &ranks[i];
                if (rank->ends != tick || (int)rank->compute.direction != turn / 2)
                    continue;
                if (is_run(pipeline, rank->compute))
                    visit(context, rank->compute);
                end_compute(pipeline, ranks, rank);
                working -= rank->finished;
            }
    }
    free(ranks);
}
