#include "engine/plan/planner.h"

#include <stdlib.h>

#include "base/auto.h"
#include "base/memory.h"
#include "engine/plan/candidate_queue.h"
#include "engine/plan/candidates.h"
#include "engine/plan/floors/memory_floor.h"
#include "engine/plan/floors/time_floor.h"

typedef struct {
    const PlanRequest *request;
    CandidateQueue queue;
    UnitCosts costs;
    MemoryFloor memory;
    TimeFloor time;
    Plan *measured;
    int measured_count;
} Search;

static TrainerConfig config_with(const PlanRequest *request, const Strategy *strategy) {
    TrainerConfig config = request->config;
    config.strategy = *strategy;
    return config;
}

static void enqueue(Search *search, Candidate candidate, Knowledge known, Bytes least) {
    TrainerConfig config = config_with(search->request, &candidate.strategy);
    candidate.known = known;
    candidate.merit =
        ranking_merit(search->request, &config, candidate.time.seconds, least.device, least.host);
    candidate_queue_add(&search->queue, candidate);
}

/* It counts only if what is known already does not rule the candidate out. */
static bool may_fit(Search *search, const TrainerConfig *config, Counting counting, Bytes *least) {
    const Budget *budget = &search->request->budget;
    *least = memory_floor(&search->memory, config, COUNT_NOTHING_MORE);
    if (counting != COUNT_NOTHING_MORE && budget_holds(budget, least->device, least->host))
        *least = memory_floor(&search->memory, config, counting);
    return budget_holds(budget, least->device, least->host);
}

/* Whether the state's shards alone fit, with the optimizer's on either side. */
static bool state_may_fit(Search *search, TrainerConfig config) {
    do {
        Bytes least = memory_floor_of_shards(&search->memory, &config);
        if (budget_holds(&search->request->budget, least.device, least.host))
            return true;
    } while (candidates_economise(search->request, SETTING_OFFLOAD_OPTIMIZER, &config));
    return false;
}

static void bound_mesh(Search *search, Candidate mesh) {
    TrainerConfig config = config_with(search->request, &mesh.strategy);
    if (!state_may_fit(search, config))
        return;
    while (candidates_enlarge(search->request, &config))
        continue;
    mesh.time.seconds = time_floor_of_mesh(&search->time, &config);
    enqueue(search, mesh, KNOWN_MESH_FLOOR, (Bytes){0});
}

static void enqueue_micro_batches(Search *search, Candidate mesh) {
    TrainerConfig config = config_with(search->request, &mesh.strategy);
    do {
        mesh.strategy = config.strategy;
        enqueue(search, mesh, KNOWN_NOTHING, (Bytes){0});
    } while (candidates_enlarge(search->request, &config));
}

/* Whether the device may hold it once `first` and the settings after it save all that they can. */
static bool any_below_may_fit(Search *search, TrainerConfig config, Setting first) {
    const Budget *budget = &search->request->budget;
    for (Setting setting = first; setting < SETTING_COUNT; setting++)
        while (candidates_economise(search->request, setting, &config))
            continue;
    return memory_floor_on_device(&search->memory, &config) <= budget->device;
}

/* The settings form a tree from the fastest, in which each candidate has one parent that is no
 * slower. Until it has been timed, a parent stands for all below it, so its memory does not count
 * in its merit. */
static void enqueue_leaner(Search *search, const Candidate *parent) {
    for (Setting setting = parent->last_changed; setting < SETTING_COUNT; setting++) {
        Candidate child = *parent;
        TrainerConfig config = config_with(search->request, &parent->strategy);
        if (!candidates_economise(search->request, setting, &config))
            continue;
        child.strategy = config.strategy;
        if (!any_below_may_fit(search, config, setting))
            continue;
        child.last_changed = setting;
        /* Recomputing more leaves less to offload, so only the floor still holds. */
        if (setting == SETTING_RECOMPUTE && config.strategy.offload_activations)
            child.time.seconds = 0;
        enqueue(search, child, KNOWN_NOTHING, (Bytes){0});
    }
}

static void bound_time(Search *search, Candidate candidate) {
    TrainerConfig config = config_with(search->request, &candidate.strategy);
    candidate.time.seconds = fmax(candidate.time.seconds, time_floor(&search->time, &config));
    enqueue(search, candidate, KNOWN_TIME_FLOOR, (Bytes){0});
}

static void count_passes(Search *search, Candidate candidate) {
    TrainerConfig config = config_with(search->request, &candidate.strategy);
    Bytes least;
    if (!may_fit(search, &config, COUNT_PASSES, &least)) {
        enqueue_leaner(search, &candidate);
        return;
    }
    candidate.time.seconds =
        fmax(candidate.time.seconds, time_floor_played(&search->time, &config));
    enqueue(search, candidate, KNOWN_PASSES, (Bytes){0});
}

static void estimate_time(Search *search, Candidate candidate) {
    const PlanRequest *request = search->request;
    TrainerConfig config = config_with(request, &candidate.strategy);
    Bytes least;
    if (may_fit(search, &config, COUNT_NOTHING_MORE, &least)) {
        candidate.time = step_time_estimate(&config, request->node_ranks, request->hardware);
        enqueue(search, candidate, KNOWN_TIME, least);
    }
    enqueue_leaner(search, &candidate);
}

static void count_first_rank(Search *search, Candidate candidate) {
    TrainerConfig config = config_with(search->request, &candidate.strategy);
    Bytes least;
    if (may_fit(search, &config, COUNT_BOTH, &least))
        enqueue(search, candidate, KNOWN_FIRST_RANK, least);
}

static void count_all_ranks(Search *search, Candidate candidate) {
    Plan plan = {.config = config_with(search->request, &candidate.strategy),
                 .time = candidate.time};
    if (!plan_measure_if_it_fits(&plan, &search->request->budget))
        return;
    candidate.plan = search->measured_count;
    APPEND(search->measured, search->measured_count) = plan;
    enqueue(search, candidate, KNOWN_ALL,
            (Bytes){memory_use_total(&plan.use, MEMORY_DEVICE),
                    memory_use_total(&plan.use, MEMORY_HOST)});
}

static bool has_mesh(const Plan *plans, int count, const Strategy *mesh) {
    for (int i = 0; i < count; i++) {
        const Strategy *other = &plans[i].config.strategy;
        if (mesh->tensor == other->tensor && mesh->context == other->context &&
            mesh->pipeline == other->pipeline && mesh->expert == other->expert &&
            mesh->shard == other->shard)
            return true;
    }
    return false;
}

static void save_in_background_if_it_fits(const PlanRequest *request, Plan *plan) {
    if (request->config.strategy.save_mode != AUTO)
        return;
    Plan background = *plan;
    background.config.strategy.save_mode = SAVE_ASYNC;
    if (plan_measure_if_it_fits(&background, &request->budget))
        *plan = background;
}

int planner_rank(const PlanRequest *request, int wanted, Plan *plans) {
    Search search = {.request = request,
                     .costs = {.hardware = request->hardware, .node_ranks = request->node_ranks}};
    search.memory.costs = search.time.costs = &search.costs;
    Meshes meshes = candidates_meshes(request);
    for (int i = 0; i < meshes.count; i++)
        enqueue(&search, (Candidate){.strategy = meshes.items[i], .mesh = i}, KNOWN_MESH,
                (Bytes){0});
    int count = 0;
    for (Candidate first; count < wanted && candidate_queue_take(&search.queue, &first);) {
        if (has_mesh(plans, count, &first.strategy))
            continue;
        switch (first.known) {
        case KNOWN_MESH: bound_mesh(&search, first); break;
        case KNOWN_MESH_FLOOR: enqueue_micro_batches(&search, first); break;
        case KNOWN_NOTHING: bound_time(&search, first); break;
        case KNOWN_TIME_FLOOR: count_passes(&search, first); break;
        case KNOWN_PASSES: estimate_time(&search, first); break;
        case KNOWN_TIME: count_first_rank(&search, first); break;
        case KNOWN_FIRST_RANK: count_all_ranks(&search, first); break;
        case KNOWN_ALL: plans[count++] = search.measured[first.plan]; break;
        }
    }
    for (int i = 0; i < count; i++)
        save_in_background_if_it_fits(request, &plans[i]);
    free(meshes.items);
    free(search.measured);
    candidate_queue_free(&search.queue);
    memory_floor_free(&search.memory);
    time_floor_free(&search.time);
    unit_costs_free(&search.costs);
    return count;
}

static double ratio(int64_t bytes, int64_t limit) {
    return (double)bytes / (double)max64(limit, 1);
}

/* How many times its budget a rank needs. */
static double excess(const Budget *budget, Bytes bytes) {
    return fmax(fmax(ratio(bytes.device, budget->device), ratio(bytes.host, budget->host)),
                ratio(bytes.device + bytes.host, budget->total));
}

static Strategy least_excessive(const PlanRequest *request) {
    MemoryFloor floor = {0};
    PlanRequest lean = *request;
    lean.is_lean = true;
    Meshes meshes = candidates_meshes(&lean);
    Strategy nearest = meshes.items[0];
    double least = INFINITY;
    for (int i = 0; i < meshes.count; i++) {
        TrainerConfig config = config_with(request, &meshes.items[i]);
        /* Offloading may only move the trouble to the host, so it is tried without as well. */
        for (Setting setting = SETTING_OFFLOAD_ACTIVATIONS - 1; setting < SETTING_COUNT;
             setting++) {
            (void)candidates_economise(request, setting, &config);
            double over = excess(&request->budget, memory_floor(&floor, &config, COUNT_BOTH));
            nearest = over < least ? config.strategy : nearest;
            least = fmin(least, over);
        }
    }
    free(meshes.items);
    memory_floor_free(&floor);
    return nearest;
}

void planner_nearest_miss(const PlanRequest *request, Plan *plan) {
    Strategy nearest = least_excessive(request);
    *plan = (Plan){.config = config_with(request, &nearest)};
    plan->time = step_time_estimate(&plan->config, request->node_ranks, request->hardware);
    plan_measure(plan, &request->budget);
}

void planner_choose(const PlanRequest *request, Plan *plan) {
    if (planner_rank(request, 1, plan) == 0)
        planner_nearest_miss(request, plan);
}
