#include "engine/train/pipeline/stage_split.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"

/* Costs are scaled down to about this in all, so that sums of squares fit. */
static const int64_t MAX_TOTAL = (int64_t)1 << 30;

typedef struct {
    int units, count;
    int first_cut;   /* the fewest units in the first stage */
    int64_t *before; /* [units + 1]: the cost of the units before each */
    int64_t limit;   /* on a stage's cost */
} Problem;

static int64_t cost_of(const Problem *problem, int first, int end) {
    return problem->before[end] - problem->before[first];
}

static bool is_allowed(const Problem *problem, int first, int end) {
    return end > first && end >= problem->first_cut &&
           cost_of(problem, first, end) <= problem->limit;
}

/* Fewer stages would do as well, since any can be cut again. */
static bool limit_can_be_met(const Problem *problem) {
    int end = problem->first_cut;
    if (!is_allowed(problem, 0, end))
        return false;
    for (int stage = 0, first = 0; stage < problem->count; stage++, first = end)
        while (end < problem->units && is_allowed(problem, first, end + 1))
            end++;
    return end == problem->units;
}

static void find_limit(Problem *problem) {
    int64_t low = 0, high = cost_of(problem, 0, problem->units);
    while (low < high) {
        problem->limit = low + (high - low) / 2;
        if (limit_can_be_met(problem))
            high = problem->limit;
        else
            low = problem->limit + 1;
    }
    problem->limit = low;
}

/* The best way on from a stage's first unit. */
typedef struct {
    int64_t squares;
    int end; /* of that stage; 0 if there is no way */
} Way;

static Way best_way(const Problem *problem, int first, int last_end, const Way *later) {
    Way best = {0};
    for (int end = (int)max64(first + 1, problem->first_cut);
         end <= last_end && is_allowed(problem, first, end); end++) {
        int64_t cost = cost_of(problem, first, end), squares = cost * cost + later[end].squares;
        if (later[end].end && (!best.end || squares < best.squares))
            best = (Way){squares, end};
    }
    return best;
}

/* The least sum of the stages' squared costs, by dynamic programming from the last stage. */
static void cut_evenly(const Problem *problem, Stages *stages) {
    int64_t width = problem->units + 1;
    int spare = problem->units - problem->count;
    Way *ways = NEW(Way, (problem->count + 1) * width); /* [stage, its first unit] */
    ways[problem->count * width + problem->units].end = problem->units;
    for (int stage = problem->count - 1; stage >= 0; stage--)
        for (int first = stage; first <= stage + spare; first++)
            ways[stage * width + first] =
                best_way(problem, first, stage + 1 + spare, &ways[(stage + 1) * width]);
    for (int stage = 0; stage < problem->count; stage++)
        stages->first_unit[stage + 1] =
            (int16_t)ways[stage * width + stages->first_unit[stage]].end;
    free(ways);
}

typedef struct {
    int64_t most, squares; /* of the ranks' costs */
    int slowest;
} Load;

static bool is_lighter(Load load, Load other) {
    return load.most != other.most ? load.most < other.most : load.squares < other.squares;
}

/* INT64_MAX at most, if a stage is not allowed. */
static Load load_of(const Problem *problem, const Stages *stages) {
    Load load = {0};
    for (int rank = 0; rank < stages->ranks; rank++) {
        int64_t cost = 0;
        for (int chunk = 0; chunk < stages->chunks; chunk++) {
            Stage stage = stages_at(stages, stages_index(stages, rank, chunk));
            if (!is_allowed(problem, stage.first, stage.end))
                return (Load){.most = INT64_MAX};
            cost += cost_of(problem, stage.first, stage.end);
        }
        load.squares += cost * cost;
        load.slowest = cost > load.most ? rank : load.slowest;
        load.most = max64(load.most, cost);
    }
    return load;
}

/* Stage `from` gives up a unit to each other stage in turn, and the cuts between them shift. */
static void try_moves(const Problem *problem, const Stages *stages, int from, Stages *best,
                      Load *lightest) {
    for (int step = 1; step >= -1; step -= 2) {
        Stages moved = *stages;
        for (int cut = from + (step > 0); cut > 0 && cut < problem->count; cut += step) {
            moved.first_unit[cut] = (int16_t)(moved.first_unit[cut] - step);
            Load load = load_of(problem, &moved);
            if (is_lighter(load, *lightest)) {
                *best = moved;
                *lightest = load;
            }
        }
    }
}

static void relieve_slowest_rank(const Problem *problem, Stages *stages) {
    Load load = load_of(problem, stages), before;
    do {
        const Stages start = *stages;
        before = load;
        for (int chunk = 0; chunk < start.chunks; chunk++)
            try_moves(problem, &start, stages_index(&start, before.slowest, chunk), stages, &load);
    } while (is_lighter(load, before));
}

static int64_t *scaled_sums(const int64_t *costs, int units) {
    int64_t total = 0, *before = NEW(int64_t, units + 1);
    for (int unit = 0; unit < units; unit++)
        total += costs[unit];
    for (int unit = 0; unit < units; unit++)
        before[unit + 1] = before[unit] + divide_up(costs[unit], total / MAX_TOTAL + 1);
    return before;
}

Stages stage_split(const int64_t *costs, int units, int ranks, int chunks) {
    Stages stages = {.ranks = ranks, .chunks = chunks};
    int count = stages_count(&stages);
    assert(count <= units && count <= MAX_STAGES);
    Problem problem = {.units = units,
                       .count = count,
                       .first_cut = count < units ? 2 : 1,
                       .before = scaled_sums(costs, units)};
    find_limit(&problem);
    cut_evenly(&problem, &stages);
    if (chunks > 1)
        relieve_slowest_rank(&problem, &stages);
    free(problem.before);
    return stages;
}
