/* The lists of actions, run by a machine that knows only what actions.h promises. Its buffers and
 * passes hold labels, and every send, receive and vote blocks. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>
#undef fail /* base/error.h has its own */

#include "base/memory.h"
#include "base/random.h"
#include "engine/train/pipeline/actions.h"
#include "engine/train/pipeline/playback.h"
#include "engine/train/pipeline/stop_vote.h"
#include "tests/sample.h"

enum { MAX_RANKS_TRIED = 9, MAX_CHUNKS = 4, MAX_SLOTS = 128, MAX_MICRO_BATCHES = 40 };

static const double SECONDS[DIRECTIONS] = {3, 5}; /* not the generator's own ratio */

/* A message is labelled with the stage that takes it. */
typedef struct {
    bool full;
    Direction direction;
    int micro_batch, stage;
    double made;
} Label;

typedef struct {
    Actions actions;
    ActionNeeds needs;
    int64_t next;
    Label buffers[MAX_SLOTS], passes[MAX_SLOTS];
    int taken[MAX_CHUNKS][DIRECTIONS]; /* micro-batches */
    int arrived, begun;                /* micro-batches whose vote it has come to, and passed */
    int most_passes, most_window;
    double clock;
} Rank;

typedef struct {
    Pipeline pipeline;
    int count; /* of the micro-batches that are run */
    StopVote vote;
    Rank ranks[MAX_RANKS_TRIED];
} Machine;

static bool holds(const Machine *machine, bool condition) {
    const Pipeline *shape = &machine->pipeline;
    if (!condition)
        print_error("%d ranks, %d chunks, %d of %d micro-batches, backward to stage %d\n",
                    shape->ranks, shape->chunks, machine->count, (int)shape->micro_batches,
                    shape->lowest_backward);
    return condition;
}

#define CHECK(machine, condition) assert_true(holds(machine, condition))

static int stage_of(const Machine *machine, const Rank *rank, int chunk) {
    return chunk * machine->pipeline.ranks + (int)(rank - machine->ranks);
}

static Label label_of(const Machine *machine, const Rank *rank, const Action *action) {
    return (Label){true, action->direction, action->micro_batch,
                   stage_of(machine, rank, action->chunk), rank->clock};
}

static void put(const Machine *machine, Label *slots, int count, int slot, Label label) {
    CHECK(machine, slot >= 0 && slot < count && count <= MAX_SLOTS && !slots[slot].full);
    slots[slot] = label;
}

static Label take(const Machine *machine, Label *slots, int slot, Label wanted) {
    CHECK(machine, slot >= 0 && slot < MAX_SLOTS);
    Label label = slots[slot];
    CHECK(machine, label.full && label.direction == wanted.direction &&
                       label.micro_batch == wanted.micro_batch && label.stage == wanted.stage);
    slots[slot].full = false;
    return label;
}

static int count_full(const Label *slots) {
    int count = 0;
    for (int slot = 0; slot < MAX_SLOTS; slot++)
        count += slots[slot].full;
    return count;
}

static void use_pass(const Machine *machine, Rank *rank, const Action *action) {
    Label label = label_of(machine, rank, action);
    label.direction = DIRECTION_FORWARD;
    if (action->kind == ACTION_FORWARD)
        put(machine, rank->passes, rank->needs.passes, action->pass, label);
    rank->most_passes = (int)max64(rank->most_passes, count_full(rank->passes));
    if (action->kind == ACTION_BACKWARD || label.stage < machine->pipeline.lowest_backward)
        take(machine, rank->passes, action->pass, label);
}

static int step_of(const Action *action) {
    return action->direction == DIRECTION_FORWARD ? 1 : -1;
}

static void compute(const Machine *machine, Rank *rank, const Action *action) {
    const Pipeline *pipeline = &machine->pipeline;
    bool forward = action->kind == ACTION_FORWARD;
    Label label = label_of(machine, rank, action);
    int last = pipeline->ranks * pipeline->chunks - 1;
    CHECK(machine, forward == (action->direction == DIRECTION_FORWARD));
    CHECK(machine, action->micro_batch == rank->taken[action->chunk][action->direction]++);
    rank->most_window =
        (int)max64(rank->most_window, rank->taken[0][DIRECTION_FORWARD] - action->micro_batch);
    use_pass(machine, rank, action);

    if (label.stage == (forward ? 0 : last))
        CHECK(machine, action->reads == NO_SLOT);
    else
        rank->clock = fmax(rank->clock, take(machine, rank->buffers, action->reads, label).made);
    label.made = rank->clock += SECONDS[action->direction];
    CHECK(machine, action->writes == NO_SLOT || action->writes != action->reads);
    if (label.stage == (forward ? last : pipeline->lowest_backward))
        CHECK(machine, action->writes == NO_SLOT);
    else
        put(machine, rank->buffers, actions_buffers(&rank->needs), action->writes, label);
}

/* What the rank would do now: NULL at its end, and while it waits for a vote. */
static const Action *current(Machine *machine, Rank *rank) {
    while (rank->next < rank->actions.count && actions_skip(&rank->actions, rank->next))
        rank->next++;
    if (rank->next == rank->actions.count)
        return NULL;
    const Action *action = &rank->actions.items[rank->next];
    if (action->micro_batch < rank->begun)
        return action;
    CHECK(machine, action->begins && action->micro_batch == rank->begun);
    rank->arrived = rank->begun + 1;
    const Rank *first = machine->ranks;
    for (int other = 0; rank == first && other < machine->pipeline.ranks; other++)
        if (machine->ranks[other].arrived < rank->arrived - machine->vote.count_lag)
            return NULL;
    if (rank != first && first->begun < rank->arrived - machine->vote.read_lag)
        return NULL;
    rank->begun++;
    return action;
}

/* It must meet the next receive that its peer makes in that direction. */
static bool try_send(Machine *machine, Rank *rank, const Action *send) {
    int ranks = machine->pipeline.ranks;
    Rank *peer = &machine->ranks[(rank - machine->ranks + ranks + step_of(send)) % ranks];
    const Action *receive = current(machine, peer);
    if (!receive || receive->kind != ACTION_RECEIVE || receive->direction != send->direction)
        return false;
    Label label = take(machine, rank->buffers, send->reads, label_of(machine, rank, send));
    label.stage += step_of(send);
    CHECK(machine, receive->micro_batch == label.micro_batch && receive->place == send->place &&
                       stage_of(machine, peer, receive->chunk) == label.stage);
    put(machine, peer->buffers, actions_buffers(&peer->needs), receive->writes, label);
    peer->next++;
    return true;
}

static bool advance(Machine *machine, Rank *rank) {
    int before = rank->arrived + rank->begun;
    const Action *action = current(machine, rank);
    if (!action || action->kind == ACTION_RECEIVE ||
        (action->kind == ACTION_SEND && !try_send(machine, rank, action)))
        return rank->arrived + rank->begun > before;
    if (action->kind != ACTION_SEND)
        compute(machine, rank, action);
    rank->next++;
    return true;
}

static void check_end(const Machine *machine, const Rank *rank) {
    const Actions *actions = &rank->actions;
    CHECK(machine, rank->next == actions->count);
    CHECK(machine, count_full(rank->buffers) == 0 && count_full(rank->passes) == 0);
    for (int chunk = 0; chunk < machine->pipeline.chunks; chunk++) {
        bool trains = stage_of(machine, rank, chunk) >= machine->pipeline.lowest_backward;
        CHECK(machine, rank->taken[chunk][DIRECTION_FORWARD] == machine->count);
        CHECK(machine, rank->taken[chunk][DIRECTION_BACKWARD] == (trains ? machine->count : 0));
    }
    CHECK(machine, rank->most_window <= rank->needs.window);
    if (machine->count == machine->pipeline.micro_batches) /* no memory is planned in vain */
        CHECK(machine,
              rank->most_passes == rank->needs.passes && rank->most_window == rank->needs.window);
    int64_t beginnings = actions->items[0].begins;
    for (int64_t i = 1; i < actions->count; i++) {
        beginnings += actions->items[i].begins;
        CHECK(machine, actions->items[i].place > actions->items[i - 1].place);
    }
    CHECK(machine, beginnings == machine->pipeline.micro_batches);
}

/* Runs the first `count` micro-batches of the lists, and gives the time that they would take if
 * only computing took any and only its inputs held it up. */
static double run(Pipeline pipeline, int count) {
    Machine *machine = NEW(Machine, 1);
    machine->pipeline = pipeline;
    machine->count = count;
    machine->vote = stop_vote_begin(NULL, "", &pipeline, count);
    for (int i = 0; i < pipeline.ranks; i++) {
        machine->ranks[i].needs = actions_needs(&pipeline, i);
        machine->ranks[i].actions = actions_list(&pipeline, i);
        machine->ranks[i].actions.micro_batches = count;
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (int i = 0; i < pipeline.ranks; i++)
            while (advance(machine, &machine->ranks[i]))
                moved = true;
    }
    double seconds = 0;
    for (int i = 0; i < pipeline.ranks; i++) {
        check_end(machine, &machine->ranks[i]);
        seconds = fmax(seconds, machine->ranks[i].clock);
        free(machine->ranks[i].actions.items);
    }
    free(machine);
    return seconds;
}

/* One rank has one chunk. */
static void for_sampled_shapes(const char *list, int one_in, void (*check)(Pipeline pipeline)) {
    int64_t index = 0;
    for (int ranks = 1; ranks <= MAX_RANKS_TRIED; ranks++)
        for (int chunks = 1; chunks <= (ranks > 1 ? MAX_CHUNKS : 1); chunks++)
            for (int count = 1; count <= MAX_MICRO_BATCHES; count++)
                if (sample_takes(list, index++, one_in))
                    check((Pipeline){ranks, chunks, count, 0});
}

static int draw(Pipeline pipeline, int bound) {
    uint64_t key = random_key((uint64_t)pipeline.ranks, (uint64_t)pipeline.chunks);
    key = random_key(key, (uint64_t)pipeline.lowest_backward);
    return (int)(random_bits(key, (uint64_t)pipeline.micro_batches) % (uint64_t)bound);
}

static void run_whole_and_cut_short(Pipeline pipeline) {
    run(pipeline, (int)pipeline.micro_batches);
    run(pipeline, draw(pipeline, (int)pipeline.micro_batches));
}

static void every_micro_batch_goes_once_through_every_stage_though_all_blocks(void **state) {
    (void)state;
    for_sampled_shapes("training", 3, run_whole_and_cut_short);
}

static void run_with_each_frozen_bottom(Pipeline pipeline) {
    while (++pipeline.lowest_backward < pipeline_stages(&pipeline))
        run_whole_and_cut_short(pipeline);
}

static void frozen_stages_take_no_gradient_and_hold_no_pass(void **state) {
    (void)state;
    for_sampled_shapes("frozen", 30, run_with_each_frozen_bottom);
}

static void run_forward_only(Pipeline shape) {
    Pipeline pipeline = pipeline_forward_only(shape.ranks, shape.chunks, shape.micro_batches);
    run_whole_and_cut_short(pipeline);
    Pipeline few = pipeline_forward_only(shape.ranks, shape.chunks, shape.ranks);
    for (int rank = 0; rank < shape.ranks; rank++) {
        ActionNeeds needs = actions_needs(&pipeline, rank), bound = actions_needs(&few, rank);
        assert_int_equal(needs.passes, 1);
        assert_true(needs.window <= bound.window);
        assert_true(actions_buffers(&needs) <= actions_buffers(&bound));
    }
}

static void an_evaluation_needs_no_more_for_being_long(void **state) {
    (void)state;
    for_sampled_shapes("forward only", 3, run_forward_only);
}

static ComputeSeconds equal_stages(void *context, Compute compute) {
    return (ComputeSeconds){SECONDS[compute.direction], *(const double *)context};
}

/* Narayanan et al., 2021. With fewer micro-batches than ranks, chunks gain nothing. */
static void check_against_textbook(Pipeline pipeline) {
    int64_t p = pipeline.ranks, v = pipeline.chunks, m = pipeline.micro_batches;
    double turn = SECONDS[DIRECTION_FORWARD] + SECONDS[DIRECTION_BACKWARD];
    double wanted = turn * (double)(m >= p ? v * m + p - 1 : v * p + m - 1);
    RankSeconds ranks[MAX_RANKS_TRIED];
    assert_float_equal(run(pipeline, (int)m), wanted, 0);
    assert_float_equal(playback_run(&pipeline, equal_stages, &(double){0}, ranks), wanted, 0);
    for (int rank = 0; rank < p; rank++) {
        assert_float_equal(ranks[rank].busy, turn * (double)(v * m), 0);
        int64_t held = v == 1 ? p - rank : 2 * (p - 1 - rank) + (v - 1) * p + 1;
        if (v == 1 || m % p == 0)
            assert_int_equal(actions_needs(&pipeline, rank).passes, min64(held, v * m));
    }
}

static void the_bubble_and_the_passes_are_the_textbooks(void **state) {
    (void)state;
    for_sampled_shapes("textbook", 3, check_against_textbook);
}

static void a_lone_micro_batch_waits_for_each_of_its_messages(void **state) {
    (void)state;
    Pipeline pipeline = {.ranks = 3, .chunks = 2, .micro_batches = 1};
    RankSeconds ranks[3];
    double turn = SECONDS[DIRECTION_FORWARD] + SECONDS[DIRECTION_BACKWARD];
    assert_float_equal(playback_run(&pipeline, equal_stages, &(double){0.5}, ranks),
                       6 * turn + 2 * 5 * 0.5, 0);
}

int main(void) {
    sample_open("actions");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_micro_batch_goes_once_through_every_stage_though_all_blocks),
        cmocka_unit_test(frozen_stages_take_no_gradient_and_hold_no_pass),
        cmocka_unit_test(an_evaluation_needs_no_more_for_being_long),
        cmocka_unit_test(the_bubble_and_the_passes_are_the_textbooks),
        cmocka_unit_test(a_lone_micro_batch_waits_for_each_of_its_messages)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
