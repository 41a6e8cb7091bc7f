#include "engine/plan/floors/time_floor.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/plan/time/optimizer_time.h"
#include "engine/plan/time/stage_time.h"
#include "engine/plan/time/step_time.h"
#include "engine/train/pipeline_config.h"

enum { DENSE, EXPERTS, KINDS };

/* An array of these has, for each unit and for the end, the sums over all units before it. */
typedef struct Trained {
    double elements[KINDS], units[KINDS];
    double shared_seconds; /* of the optimizer's work that a stage's ranks share */
} Trained;

/* Seconds for each unit, and for each of its logical elements. */
typedef struct {
    double unit, element;
} Rate;

typedef struct {
    Rate gather[KINDS], scatter[KINDS], replicate[KINDS];
    Rate share[KINDS]; /* of an element that a rank updates, rather than seconds */
} Rates;

static const Trained *trained_of(TimeFloor *floor, const TrainerConfig *config) {
    if (floor->trained)
        return floor->trained;
    const TensorTable *table = config->table;
    const ParamGrouping *groups = &config->param_groups;
    Prices prices = unit_costs_prices(floor->costs, config);
    Trained *before = floor->trained = NEW(Trained, table->units + 1);
    for (int i = 0; i < table->count; i++) {
        const Tensor *tensor = &table->tensors[i];
        int kind = tensor->split == SPLIT_EXPERTS ? EXPERTS : DENSE;
        if (!param_groups_train(groups, i))
            continue;
        before[tensor->unit + 1].elements[kind] += (double)tensor_elements(tensor);
        before[tensor->unit + 1].units[kind] = 1;
        before[tensor->unit + 1].shared_seconds +=
            optimizer_shared_seconds(&prices, groups->optimizers[groups->group_of[i]], tensor);
    }
    for (int unit = 0; unit < table->units; unit++) {
        before[unit + 1].shared_seconds += before[unit].shared_seconds;
        for (int kind = 0; kind < KINDS; kind++) {
            before[unit + 1].elements[kind] += before[unit].elements[kind];
            before[unit + 1].units[kind] += before[unit].units[kind];
        }
    }
    return before;
}

/* Of a ring in which a rank's part of an element has that many bytes. */
static void add_ring(const Prices *prices, const Mesh *mesh, Group group, double bytes,
                     Rate *rate) {
    int size = mesh_group_size(mesh, group);
    double latency = price_ring(prices, mesh, group, 0);
    double a_byte = (price_ring(prices, mesh, group, GIB) - latency) / GIB;
    rate->unit += latency;
    rate->element += a_byte * bytes * (size - 1) / size;
}

/* The same of a reduce-scatter of gradients. Narrowed, its time is not linear in its bytes, but is
 * at least theirs alone. */
static void add_scatter(const Prices *prices, const Mesh *mesh, Group group, double bytes,
                        Rate *rate) {
    if (!mesh_group_narrows(mesh, group)) {
        add_ring(prices, mesh, group, bytes, rate);
        return;
    }
    int size = mesh_group_size(mesh, group);
    double a_byte = (price_narrow_scatter(prices, mesh, group, GIB) -
                     price_narrow_scatter(prices, mesh, group, 0)) /
                    GIB;
    rate->element += a_byte * bytes * (size - 1) / size;
}

static const Rates *rates_of(TimeFloor *floor, const TrainerConfig *config) {
    const Strategy *s = &config->strategy;
    MemoKey key = {{s->tensor, s->context, s->expert, s->pipeline, s->shard}};
    Rates *rates = memo_find(&floor->rates, key);
    if (rates)
        return rates;
    rates = memo_add(&floor->rates, key, sizeof *rates);
    Prices prices = unit_costs_prices(floor->costs, config);
    Mesh mesh = mesh_at(trainer_mesh_shape(config), 0);
    double weight = (double)dtype_size(config->fp8 ? DTYPE_E4M3 : config->dtype),
           gradient = (double)dtype_size(mesh.narrows ? DTYPE_BF16 : config->gradient_dtype);
    for (int kind = 0; kind < KINDS; kind++) {
        Sharding over = kind == EXPERTS ? expert_sharding(&mesh) : DATA_PARALLEL_SHARDING;
        double part = 1 / (double)(kind == EXPERTS ? s->expert : s->tensor);
        double shard = part / mesh_group_size(&mesh, over.gather);
        add_ring(&prices, &mesh, over.gather, part * weight, &rates->gather[kind]);
        add_scatter(&prices, &mesh, over.reduce, part * gradient, &rates->scatter[kind]);
        add_scatter(&prices, &mesh, over.replicate, shard * gradient, &rates->replicate[kind]);
        add_ring(&prices, &mesh, over.replicate, shard * gradient, &rates->replicate[kind]);
        rates->share[kind].element = shard;
    }
    return rates;
}

static double seconds_at(const Rate rates[KINDS], const Trained *first, const Trained *end) {
    double seconds = 0;
    for (int kind = 0; kind < KINDS; kind++)
        seconds += rates[kind].unit * (end->units[kind] - first->units[kind]) +
                   rates[kind].element * (end->elements[kind] - first->elements[kind]);
    return seconds;
}

typedef struct {
    const TrainerConfig *config;
    Prices prices;
    const RowCosts *row;
    const Trained *trained;
    const Rates *rates;
    const RowCosts *companion_row; /* NULL without one */
    const Stages *companion_stages;
} Costs;

/* Its forward work for a micro-batch, in the stages from `first` up to `end`. */
static double companion_seconds(const Costs *costs, int first, int end) {
    if (!costs->companion_row)
        return 0;
    const Work *before = costs->companion_row->before;
    const int16_t *units = costs->companion_stages->first_unit;
    return (double)costs->config->strategy.micro_batch *
           (before[units[end]].forward - before[units[first]].forward);
}

static const RowCosts *companion_row(TimeFloor *floor, const TrainerConfig *config) {
    if (!config->companion.kind)
        return NULL;
    TrainerConfig alone = companion_config(config);
    floor->companion_costs.hardware = floor->costs->hardware;
    floor->companion_costs.node_ranks = floor->costs->node_ranks;
    return unit_costs_of_row(&floor->companion_costs, &alone);
}

static const Stages *companion_stages(TimeFloor *floor, const TrainerConfig *config) {
    if (config->companion.kind != COMPANION_SEPARATE)
        return unit_costs_stages(floor->costs, config);
    TrainerConfig alone = companion_config(config);
    return unit_costs_stages(&floor->companion_costs, &alone);
}

static Work work_between(const Costs *costs, int first, int end) {
    const Work *before = costs->row->before;
    double rows = (double)costs->config->strategy.micro_batch;
    return (Work){rows * (before[end].forward - before[first].forward),
                  rows * (before[end].backward - before[first].backward)};
}

/* What the blocks of a stage that train send in each turn. An adapter may stay gathered whatever
 * the strategy says, and a stage that has its rank to itself finds its last few blocks still there.
 */
static Work repeated_traffic(const Costs *costs, Stage stage, int blocks) {
    const TrainerConfig *config = costs->config;
    const Trained *end = &costs->trained[min64(stage.end, head_unit(config->table))];
    Work traffic = {0};
    if (config->model->lora.rank)
        return traffic;
    int count = blocks - (config->strategy.chunks > 1 ? 0 : GATHER_WINDOW);
    if (config->strategy.reshard_after_forward && count > 0 &&
        config->model->layers > 2 * GATHER_WINDOW)
        traffic.forward = traffic.backward =
            seconds_at(costs->rates->gather, end - blocks, end) * count / blocks;
    if (!unit_costs_reduce_once(config))
        traffic.backward += seconds_at(costs->rates->scatter, end - blocks, end);
    return traffic;
}

static double offload_seconds(const Costs *costs, int blocks) {
    const Strategy *strategy = &costs->config->strategy;
    int64_t rows = unit_costs_offloaded_blocks(strategy, blocks, strategy->chunks > 1 ? 2 : 1) *
                   strategy->micro_batch;
    double filled = (double)trainer_usual_length(costs->config) / (double)costs->config->seq_len;
    return rows ? price_offload(&costs->prices, filled * (double)(rows * costs->row->kept_bytes))
                : 0;
}

static double turn_seconds(const Prices *prices, double work, double collectives, double offload) {
    return work +
           price_exposed(prices, collectives + price_exposed(prices, offload, collectives), work);
}

/* Sums over one rank's stages. */
typedef struct {
    double turns;       /* forward and backward, of each micro-batch */
    double first, last; /* what those micro-batches take besides */
    double update, longest_backward;
} RankFloor;

/* A later stage gathers its first unit while the pipeline fills. */
static void add_stage(const Costs *costs, Stage stage, RankFloor *rank) {
    const Prices *prices = &costs->prices;
    const Rates *rates = costs->rates;
    const Trained *first = &costs->trained[stage.first], *end = &costs->trained[stage.end];
    int blocks = unit_costs_backward_blocks(costs->row, costs->config->table, stage);
    Work work = work_between(costs, stage.first, stage.end),
         each = repeated_traffic(costs, stage, blocks);
    double offload = offload_seconds(costs, blocks);
    double forward = turn_seconds(prices, work.forward, each.forward, offload),
           backward = turn_seconds(prices, work.backward, each.backward, offload);
    double gather = seconds_at(rates->gather, first + (stage.first > 0), end);
    double reduce = fmax(each.backward, seconds_at(rates->scatter, first, end)) +
                    seconds_at(rates->replicate, first, end);
    rank->turns += forward + backward;
    rank->first += turn_seconds(prices, work.forward, gather, offload) - forward;
    rank->last += turn_seconds(prices, work.backward, reduce, offload) - backward;
    bool is_offloaded = costs->config->strategy.offload_optimizer;
    rank->update += seconds_at(rates->share, first, end) * costs->row->update[is_offloaded];
    rank->update +=
        (end->shared_seconds - first->shared_seconds) / trainer_stage_ranks(costs->config);
    rank->longest_backward = fmax(rank->longest_backward, backward);
}

static RankFloor rank_floor(const Costs *costs, const Stages *stages, int rank) {
    RankFloor own = {0};
    for (int chunk = 0; chunk < stages->chunks; chunk++) {
        int stage = stages_index(stages, rank, chunk);
        add_stage(costs, stages_at(stages, stage), &own);
        own.turns += companion_seconds(costs, stage, stage + 1);
    }
    return own;
}

static Costs costs_of(TimeFloor *floor, const TrainerConfig *config) {
    return (Costs){config,
                   unit_costs_prices(floor->costs, config),
                   unit_costs_of_row(floor->costs, config),
                   trained_of(floor, config),
                   rates_of(floor, config),
                   companion_row(floor, config),
                   companion_stages(floor, config)};
}

/* Two paths bound a step. On one, a rank takes every micro-batch through its own stages; the first
 * must come to it, and after the last it reduces while that goes back. On the other, the first
 * micro-batch goes all the way round, and the rest follow it through the slowest backward pass. */
double time_floor(TimeFloor *floor, const TrainerConfig *config) {
    Costs costs = costs_of(floor, config);
    const Stages *stages = unit_costs_stages(floor->costs, config);
    double micro_batches = (double)trainer_micro_batches_of(config, config->global_batch);
    bool ends_on_rank_0 = costs.row->before[stages->first_unit[1]].backward > 0;
    double busiest = 0, round_trip = 0, slowest = 0, update = 0;
    for (int rank = 0; rank < stages->ranks; rank++) {
        RankFloor own = rank_floor(&costs, stages, rank);
        Work before = work_between(&costs, 0, stages->first_unit[rank]);
        before.forward += companion_seconds(&costs, 0, rank);
        busiest = fmax(busiest, before.forward + own.first + micro_batches * own.turns +
                                    fmax(own.last, before.backward));
        round_trip += own.turns + own.first + (rank == 0 && ends_on_rank_0 ? own.last : 0);
        slowest = fmax(slowest, own.longest_backward);
        update = fmax(update, own.update);
    }
    return fmax(busiest, round_trip + (micro_batches - 1) * slowest) + update;
}

/* When each rank ends, if the stages had only their units' own work. */
static const double *played_ends(TimeFloor *floor, const Costs *costs, const Stages *stages) {
    const TrainerConfig *config = costs->config;
    const Strategy *s = &config->strategy;
    MemoKey key = {
        {s->tensor, s->context, s->expert, s->pipeline, s->chunks, s->micro_batch, s->recompute}};
    double *ends = memo_find(&floor->ends, key);
    if (ends)
        return ends;
    StageTime *times = NEW(StageTime, stages_count(stages));
    for (int i = 0; i < stages_count(stages); i++) {
        Work work = work_between(costs, stages->first_unit[i], stages->first_unit[i + 1]);
        work.forward += companion_seconds(costs, i, i + 1);
        times[i].first_forward.compute = times[i].actions[DIRECTION_FORWARD].compute = work.forward;
        times[i].actions[DIRECTION_BACKWARD].compute = work.backward;
    }
    Pipeline pipeline =
        trainer_pipeline(config, stages, trainer_micro_batches_of(config, config->global_batch));
    ends = memo_add(&floor->ends, key, stages->ranks * (int64_t)sizeof *ends);
    step_time_play(&pipeline, times, ends);
    free(times);
    return ends;
}

double time_floor_played(TimeFloor *floor, const TrainerConfig *config) {
    Costs costs = costs_of(floor, config);
    const Stages *stages = unit_costs_stages(floor->costs, config);
    const double *ends = played_ends(floor, &costs, stages);
    double summed = 0, update = 0;
    for (int rank = 0; rank < stages->ranks; rank++) {
        RankFloor own = rank_floor(&costs, stages, rank);
        summed = fmax(summed, ends[rank] + own.last);
        update = fmax(update, own.update);
    }
    return summed + update;
}

double time_floor_of_mesh(TimeFloor *floor, const TrainerConfig *config) {
    Work row = unit_costs_of_row(floor->costs, config)->before[config->table->units];
    if (config->companion.kind)
        row.forward += companion_row(floor, config)->before[config->companion.table->units].forward;
    double rows = (double)divide_up(config->global_batch, trainer_data_ranks(config));
    return rows * (row.forward + row.backward) / (double)config->strategy.pipeline;
}

void time_floor_free(TimeFloor *floor) {
    unit_costs_free(&floor->companion_costs);
    memo_free(&floor->rates);
    memo_free(&floor->ends);
    free(floor->trained);
}
