/* The balancing of stages, against a search of every split. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/numbers.h"
#include "base/random.h"
#include "engine/train/pipeline/stage_split.h"
#include "tests/sample.h"

enum { MAX_UNITS = 14, CASES = 4000 };

typedef struct {
    int64_t slowest_stage, slowest_rank, squares;
} Quality;

static Quality quality_of(const int64_t *costs, const Stages *stages) {
    Quality quality = {0};
    int64_t ranks[MAX_STAGES] = {0};
    for (int stage = 0; stage < stages_count(stages); stage++) {
        int64_t cost = 0;
        assert_true(stages->first_unit[stage] < stages->first_unit[stage + 1]);
        for (int unit = stages->first_unit[stage]; unit < stages->first_unit[stage + 1]; unit++)
            cost += costs[unit];
        quality.slowest_stage = max64(quality.slowest_stage, cost);
        quality.slowest_rank = max64(quality.slowest_rank, ranks[stage % stages->ranks] += cost);
        quality.squares += cost * cost;
    }
    return quality;
}

/* Bit u of `cuts` begins a stage at unit u. False if that is no split that may be chosen. */
static bool split_at(unsigned cuts, int units, Stages *stages) {
    int count = stages_count(stages), stage = 0;
    if (__builtin_popcount(cuts) != count || !(cuts & 1) || ((cuts & 2) && count < units))
        return false;
    for (int unit = 0; unit < units; unit++)
        if (cuts >> unit & 1)
            stages->first_unit[stage++] = (int16_t)unit;
    stages->first_unit[count] = (int16_t)units;
    return true;
}

/* By its slowest stage, then its slowest rank, then its squares. */
static Quality best_of_all(const int64_t *costs, int units, int ranks, int chunks) {
    Stages stages = {.ranks = ranks, .chunks = chunks};
    Quality best = {.slowest_stage = INT64_MAX};
    for (unsigned cuts = 0; cuts < 1U << units; cuts++) {
        if (!split_at(cuts, units, &stages))
            continue;
        Quality it = quality_of(costs, &stages);
        if (it.slowest_stage != best.slowest_stage ? it.slowest_stage < best.slowest_stage
            : it.slowest_rank != best.slowest_rank ? it.slowest_rank < best.slowest_rank
                                                   : it.squares < best.squares)
            best = it;
    }
    return best;
}

static int draw(int index, int purpose, int bound) {
    return (int)(random_bits(random_key(0, (uint64_t)index), (uint64_t)purpose) % (uint64_t)bound);
}

/* The embedding is free, the head costs up to five layers, and layers may differ. */
static int draw_costs(int index, bool alike, int64_t *costs) {
    int units = 4 + draw(index, MAX_UNITS, MAX_UNITS - 3);
    costs[0] = 0;
    for (int unit = 1; unit < units - 1; unit++)
        costs[unit] = alike ? 10 : 1 + draw(index, unit, 20);
    costs[units - 1] = 1 + draw(index, 0, 50);
    return units;
}

static void no_split_has_a_faster_slowest_rank_or_is_more_even(void **state) {
    (void)state;
    for (int index = 0; index < CASES; index++) {
        if (!sample_takes("one chunk", index, 10))
            continue;
        int64_t costs[MAX_UNITS];
        int units = draw_costs(index, index % 2, costs), ranks = 1 + draw(index, -1, units);
        Stages stages = stage_split(costs, units, ranks, 1);
        Quality got = quality_of(costs, &stages), best = best_of_all(costs, units, ranks, 1);
        assert_int_equal(stages.first_unit[0], 0);
        assert_int_equal(stages.first_unit[ranks], units);
        assert_int_equal(got.slowest_rank, best.slowest_rank);
        assert_int_equal(got.squares, best.squares);
    }
}

/* The slowest rank is found by local moves, which need not find the best for layers that differ. */
static void chunks_keep_the_fastest_slowest_stage_and_even_out_the_ranks(void **state) {
    (void)state;
    int64_t found = 0, possible = 0;
    for (int index = 0; index < CASES; index++) {
        if (!sample_takes("chunks", index, 10))
            continue;
        int64_t costs[MAX_UNITS];
        bool alike = index % 2;
        int units = draw_costs(index, alike, costs), ranks = 2 + draw(index, -1, units / 2 - 1);
        int chunks = 2 + draw(index, -2, units / ranks - 1);
        Stages stages = stage_split(costs, units, ranks, chunks);
        Quality got = quality_of(costs, &stages), best = best_of_all(costs, units, ranks, chunks);
        assert_int_equal(got.slowest_stage, best.slowest_stage);
        if (alike)
            assert_int_equal(got.slowest_rank, best.slowest_rank);
        found += got.slowest_rank;
        possible += best.slowest_rank;
    }
    assert_true(100 * found < 103 * possible);
}

/* Llama 3.1 405B's layers and head, in FLOP for a token. */
static void early_ranks_get_the_fewer_layers(void **state) {
    (void)state;
    enum { UNITS = 128, RANKS = 16 };
    int64_t costs[UNITS] = {[UNITS - 1] = 12608077824};
    for (int unit = 1; unit < UNITS - 1; unit++)
        costs[unit] = 19931332608;
    Stages stages = stage_split(costs, UNITS, RANKS, 1);
    for (int stage = 1; stage < RANKS; stage++) /* 7 layers, then 8 each, then 7 and the head */
        assert_int_equal(stages.first_unit[stage], 8 * stage);
    stages = stage_split(costs, UNITS, RANKS, UNITS / RANKS);
    for (int stage = 0; stage <= UNITS; stage++)
        assert_int_equal(stages.first_unit[stage], stage);
}

int main(void) {
    sample_open("stage split");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_split_has_a_faster_slowest_rank_or_is_more_even),
        cmocka_unit_test(chunks_keep_the_fastest_slowest_stage_and_even_out_the_ranks),
        cmocka_unit_test(early_ranks_get_the_fewer_layers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
