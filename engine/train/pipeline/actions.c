#include "engine/train/pipeline/actions.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"

/* One is sent while the next is computed. */
enum { OUTPUT_BUFFERS = 2 };
enum { PLACES_PER_COMPUTE = 2 }; /* its own, and its message's */

/* Whether its pass is then free. */
static bool ends_pass(const Pipeline *pipeline, Compute compute) {
    return compute.direction == DIRECTION_BACKWARD || !compute_goes_backward(pipeline, compute);
}

typedef struct {
    const Pipeline *pipeline;
    ActionNeeds needs;
    int passes;
    int64_t newest, received[DIRECTIONS], sent[DIRECTIONS];
} Tally;

static void tally_compute(void *context, Compute compute) {
    Tally *tally = context;
    ActionNeeds *needs = &tally->needs;
    tally->passes += compute.direction == DIRECTION_FORWARD;
    needs->passes = (int)max64(needs->passes, tally->passes);
    tally->passes -= ends_pass(tally->pipeline, compute);
    tally->newest = max64(tally->newest, compute.micro_batch);
    needs->window = (int)max64(needs->window, tally->newest - compute.micro_batch + 1);
    tally->received[compute.direction] += compute_receives(tally->pipeline, compute);
    tally->sent[compute.direction] += compute_sends(tally->pipeline, compute);
}

/* A neighbour can be ahead by the difference of the two warm-ups and one more. Where the ring
 * closes, a whole group can wait for its next chunk. */
static int64_t most_waiting(const Pipeline *pipeline, int rank, Direction direction) {
    int first = direction == DIRECTION_FORWARD ? 0 : pipeline->ranks - 1;
    if (pipeline->chunks == 1)
        return 2;
    return rank == first ? compute_group_size(pipeline) : 3;
}

ActionNeeds actions_needs(const Pipeline *pipeline, int rank) {
    Pipeline walked = *pipeline;
    if (pipeline->chunks == 1) /* it has been steady by then */
        walked.micro_batches = min64(pipeline->micro_batches, pipeline->ranks);
    Tally tally = {.pipeline = &walked};
    compute_order_of_rank(&walked, rank, tally_compute, &tally);
    for (Direction direction = 0; direction < DIRECTIONS; direction++) {
        tally.needs.inputs[direction] =
            (int)min64(tally.received[direction], most_waiting(pipeline, rank, direction));
        tally.needs.outputs[direction] = (int)min64(tally.sent[direction], OUTPUT_BUFFERS);
    }
    return tally.needs;
}

int actions_buffers(const ActionNeeds *needs) {
    int count = 0;
    for (Direction direction = 0; direction < DIRECTIONS; direction++)
        count += needs->inputs[direction] + needs->outputs[direction];
    return count;
}

/* One set of message buffers. */
typedef struct {
    int first, count;
    int64_t written, read;
} Rotation;

static int32_t rotation_write(Rotation *rotation) {
    assert(rotation->written - rotation->read < rotation->count);
    return rotation->first + (int32_t)(rotation->written++ % rotation->count);
}

static int32_t rotation_read(Rotation *rotation) {
    assert(rotation->read < rotation->written);
    return rotation->first + (int32_t)(rotation->read++ % rotation->count);
}

typedef struct {
    const Pipeline *pipeline;
    int rank;
    ActionNeeds needs;
    Actions actions;
    int64_t begun, place;
    Rotation inputs[DIRECTIONS], outputs[DIRECTIONS];
    int32_t *pass_of;     /* [window, chunks] */
    int32_t *free_passes; /* a stack */
    int free_count;
} Lister;

static Action *add(Lister *lister, ActionKind kind, Compute compute) {
    Action *action = &APPEND(lister->actions.items, lister->actions.count);
    *action = (Action){.kind = kind,
                       .direction = compute.direction,
                       .micro_batch = (int32_t)compute.micro_batch,
                       .chunk = compute.chunk,
                       .pass = NO_SLOT,
                       .reads = NO_SLOT,
                       .writes = NO_SLOT,
                       .begins = compute.micro_batch == lister->begun,
                       .place = lister->place + (kind == ACTION_SEND || kind == ACTION_RECEIVE)};
    lister->begun += action->begins;
    return action;
}

static int32_t assign_pass(Lister *lister, Compute compute) {
    int64_t row = compute.micro_batch % lister->needs.window;
    int32_t *pass = &lister->pass_of[row * lister->pipeline->chunks + compute.chunk];
    if (compute.direction == DIRECTION_FORWARD) {
        assert(lister->free_count > 0);
        *pass = lister->free_passes[--lister->free_count];
    }
    if (ends_pass(lister->pipeline, compute))
        lister->free_passes[lister->free_count++] = *pass;
    return *pass;
}

static void add_compute(Lister *lister, Compute compute) {
    Direction direction = compute.direction;
    Action *action =
        add(lister, direction == DIRECTION_FORWARD ? ACTION_FORWARD : ACTION_BACKWARD, compute);
    action->pass = assign_pass(lister, compute);
    if (compute_receives(lister->pipeline, compute))
        action->reads = rotation_read(&lister->inputs[direction]);
    if (!compute_sends(lister->pipeline, compute))
        return;
    action->writes = rotation_write(&lister->outputs[direction]);
    add(lister, ACTION_SEND, compute)->reads = rotation_read(&lister->outputs[direction]);
}

static void list_compute(void *context, Compute compute) {
    Lister *lister = context;
    lister->place += PLACES_PER_COMPUTE;
    if (compute.rank == lister->rank)
        add_compute(lister, compute);
    if (!compute_sends(lister->pipeline, compute))
        return;
    Compute successor = compute_successor(lister->pipeline, compute);
    if (successor.rank == lister->rank)
        add(lister, ACTION_RECEIVE, successor)->writes =
            rotation_write(&lister->inputs[compute.direction]);
}

Actions actions_list(const Pipeline *pipeline, int rank) {
    assert(pipeline->ranks > 1 || pipeline->chunks == 1);
    ActionNeeds needs = actions_needs(pipeline, rank);
    Lister lister = {.pipeline = pipeline,
                     .rank = rank,
                     .needs = needs,
                     .actions = {.pipeline = *pipeline, .micro_batches = pipeline->micro_batches},
                     .pass_of = NEW(int32_t, (int64_t)needs.window * pipeline->chunks),
                     .free_passes = NEW(int32_t, needs.passes)};
    for (int pass = needs.passes - 1; pass >= 0; pass--)
        lister.free_passes[lister.free_count++] = pass;
    int first = 0;
    for (Direction direction = 0; direction < DIRECTIONS; direction++) {
        lister.inputs[direction] = (Rotation){.first = first, .count = needs.inputs[direction]};
        first += needs.inputs[direction];
        lister.outputs[direction] = (Rotation){.first = first, .count = needs.outputs[direction]};
        first += needs.outputs[direction];
    }
    compute_order_of_all(pipeline, list_compute, &lister);
    free(lister.pass_of);
    free(lister.free_passes);
    return lister.actions;
}

int64_t actions_places(const Pipeline *pipeline, int64_t micro_batches) {
    return micro_batches * pipeline_stages(pipeline) * DIRECTIONS * PLACES_PER_COMPUTE;
}

static const Action *nearest_compute(const Actions *actions, int64_t index, int step) {
    for (index += step; index >= 0 && index < actions->count; index += step) {
        const Action *action = &actions->items[index];
        bool computes = action->kind == ACTION_FORWARD || action->kind == ACTION_BACKWARD;
        if (computes && !actions_skip(actions, index))
            return action;
    }
    return NULL;
}

const Action *actions_next_compute(const Actions *actions, int64_t index) {
    return nearest_compute(actions, index, 1);
}

const Action *actions_last_compute(const Actions *actions, int64_t index) {
    return nearest_compute(actions, index, -1);
}

bool actions_continue(const Action *first, const Action *second) {
    return first && second && first->micro_batch == second->micro_batch &&
           first->chunk == second->chunk;
}
