#include "shard/parallel/expert_parallel.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

typedef enum { TO_EXPERTS, FROM_EXPERTS } Direction;

/* Some rows, among all those for one rank's experts. */
typedef struct {
    int64_t first, count;
} Run;

void expert_parallel_lay_out(ExpertParallel *parallel, const Mesh *mesh, int64_t experts,
                             int64_t round_rows, int64_t row_bytes, Arena *arena) {
    int ranks = mesh_group_size(mesh, GROUP_EXPERT);
    *parallel = (ExpertParallel){.mesh = mesh,
                                 .ranks = ranks,
                                 .rank = mesh_group_rank(mesh, GROUP_EXPERT),
                                 .experts = experts,
                                 .own_experts = experts / ranks,
                                 .round_rows = round_rows,
                                 .row_bytes = row_bytes,
                                 .transfers = NEW(Transfer, 2 * experts),
                                 .sizes = NEW(int32_t, experts / ranks)};
    parallel->gathered = arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS,
                                    ranks * experts * (int64_t)sizeof(int32_t));
    parallel->computed = arena_event(arena, false);
    parallel->returned = arena_event(arena, false);
    for (int i = 0; i < ROUNDS_IN_FLIGHT; i++)
        parallel->arrived[i] = arena_event(arena, false);
}

void expert_parallel_free(ExpertParallel *parallel) {
    free(parallel->transfers);
    free(parallel->sizes);
    *parallel = (ExpertParallel){0};
}

static Collective *group_of(const ExpertParallel *parallel) {
    return parallel->mesh->groups[GROUP_EXPERT];
}

static void follow_compute(const ExpertParallel *parallel) {
    Device *device = group_of(parallel)->device;
    device->backend->record(device, STREAM_COMPUTE, parallel->computed);
    device->backend->wait(device, STREAM_EXCHANGE, parallel->computed);
}

static void hold_up_compute(const ExpertParallel *parallel, Event *event) {
    Device *device = group_of(parallel)->device;
    span_begin(device, COST_COMMUNICATION, "wait for the experts' rows");
    device->backend->wait(device, STREAM_COMPUTE, event);
    span_end(device);
}

void expert_parallel_share_counts(const ExpertParallel *parallel, const int32_t *own,
                                  int32_t *counts, Event *shared) {
    Collective *group = group_of(parallel);
    int64_t bytes = parallel->ranks * parallel->experts * (int64_t)sizeof *counts;
    follow_compute(parallel);
    collective_all_gather(group, DTYPE_F32, parallel->experts, own, parallel->gathered); /* words */
    group->device->backend->copy(group->device, STREAM_EXCHANGE,
                                 &(Copy){COPY_TO_HOST, counts, parallel->gathered, bytes});
    group->device->backend->record(group->device, STREAM_EXCHANGE, shared);
}

static int64_t rows_of_expert(const ExpertParallel *parallel, const int32_t *counts,
                              int64_t expert) {
    int64_t rows = 0;
    for (int sender = 0; sender < parallel->ranks; sender++)
        rows += counts[sender * parallel->experts + expert];
    return rows;
}

int64_t expert_parallel_rounds(const ExpertParallel *parallel, const int32_t *counts) {
    int64_t most = 1;
    for (int64_t expert = 0, rows = 0; expert < parallel->experts; expert++) {
        rows = expert % parallel->own_experts ? rows : 0;
        rows += rows_of_expert(parallel, counts, expert);
        most = max64(most, rows);
    }
    return divide_up(most, parallel->round_rows);
}

/* The part of a run that is in a round. Its count is 0 or less if there is none. */
static Run within(const ExpertParallel *parallel, Round round, Run run) {
    int64_t begin = round.index * parallel->round_rows, first = max64(run.first, begin);
    return (Run){first, min64(run.first + run.count, begin + parallel->round_rows) - first};
}

/* An expert with no rows goes with the row before it, or else with the first round. */
RoundExperts expert_parallel_experts(const ExpertParallel *parallel, Round round) {
    RoundExperts found = {.sizes = parallel->sizes};
    Run run = {0, 0};
    for (int64_t own = 0; own < parallel->own_experts; own++, run.first += run.count) {
        run.count =
            rows_of_expert(parallel, round.counts, parallel->rank * parallel->own_experts + own);
        Run part = within(parallel, round, run.count ? run : (Run){max64(run.first - 1, 0), 1});
        if (part.count <= 0)
            continue;
        if (found.count == 0) {
            found.first = own;
            found.continues = part.first > run.first;
        }
        parallel->sizes[found.count++] = run.count ? (int32_t)part.count : 0;
    }
    return found;
}

/* Both ranks of a pair list what passes between them in order of expert, so it matches. */
static void move(const ExpertParallel *parallel, Round round, Direction direction, char *sorted,
                 char *received) {
    Collective *group = group_of(parallel);
    Device *device = group->device;
    int self = parallel->rank, count = 0;
    int64_t row_bytes = parallel->row_bytes, round_first = round.index * parallel->round_rows;
    bool outward = direction == TO_EXPERTS;
    Run run = {0, 0};
    for (int64_t expert = 0, sorted_first = 0; expert < parallel->experts; expert++) {
        int holder = (int)(expert / parallel->own_experts);
        run.first = expert % parallel->own_experts ? run.first : 0;
        for (int sender = 0; sender < parallel->ranks; sender++, run.first += run.count) {
            run.count = round.counts[sender * parallel->experts + expert];
            Run part = within(parallel, round, run);
            if (part.count <= 0 || (sender != self && holder != self))
                continue;
            int64_t bytes = part.count * row_bytes;
            char *at_sender = sender == self
                                  ? sorted + (sorted_first + part.first - run.first) * row_bytes
                                  : NULL;
            char *at_holder = received + (part.first - round_first) * row_bytes;
            if (sender == holder)
                device->backend->copy(device, STREAM_EXCHANGE,
                                      &(Copy){COPY_ON_DEVICE, outward ? at_holder : at_sender,
                                              outward ? at_sender : at_holder, bytes});
            else
                parallel->transfers[count++] = sender == self
                                                   ? (Transfer){holder, outward, at_sender, bytes}
                                                   : (Transfer){sender, !outward, at_holder, bytes};
        }
        sorted_first += round.counts[self * parallel->experts + expert];
    }
    if (count > 0)
        collective_transfer(group, parallel->transfers, count);
}

void expert_parallel_dispatch(const ExpertParallel *parallel, Round round, const void *sorted,
                              void *received) {
    Device *device = group_of(parallel)->device;
    if (round.index == 0)
        follow_compute(parallel);
    span_begin_at(device, STREAM_EXCHANGE, (WorkSpan){COST_UNSAID, "dispatch", round.index});
    move(parallel, round, TO_EXPERTS, (char *)sorted, received);
    span_end_at(device, STREAM_EXCHANGE);
    device->backend->record(device, STREAM_EXCHANGE,
                            parallel->arrived[round.index % ROUNDS_IN_FLIGHT]);
}

void expert_parallel_await(const ExpertParallel *parallel, Round round) {
    hold_up_compute(parallel, parallel->arrived[round.index % ROUNDS_IN_FLIGHT]);
}

void expert_parallel_return(const ExpertParallel *parallel, Round round, const void *results,
                            void *sorted) {
    Device *device = group_of(parallel)->device;
    follow_compute(parallel);
    span_begin_at(device, STREAM_EXCHANGE, (WorkSpan){COST_UNSAID, "combine", round.index});
    move(parallel, round, FROM_EXPERTS, sorted, (char *)results);
    span_end_at(device, STREAM_EXCHANGE);
}

void expert_parallel_finish(const ExpertParallel *parallel) {
    Device *device = group_of(parallel)->device;
    device->backend->record(device, STREAM_EXCHANGE, parallel->returned);
    hold_up_compute(parallel, parallel->returned);
}
