#include "engine/plan/time/state_time.h"

static double slot_bytes(const State *state) {
    return (double)(state->slot_count * dtype_size(state->settings.state_dtype));
}

double state_time_update_bytes(const State *state) {
    const StateSettings *settings = &state->settings;
    /* For FP8 the weights are read for their amax, and again for their cast. */
    int64_t cast = settings->fp8 ? 2 * dtype_size(settings->dtype) + (int64_t)sizeof(Fp8) : 0;
    /* Compression reads and writes them, and with a mask the gradients too. */
    if (settings->compressed)
        cast += 2 * dtype_size(settings->dtype);
    if (settings->masked)
        cast += 2 * (dtype_size(settings->gradient_dtype) + (int64_t)sizeof(Bf16));
    return 2 * slot_bytes(state) + (double)(2 * dtype_size(settings->gradient_dtype) + cast) +
           (state->has_master ? (double)dtype_size(settings->dtype) : 0);
}

static void add_gathers(const Prices *prices, const ParamGroup *group, int unit, StateTime *time) {
    const Layout *layout = &group->layout;
    int64_t shard = state_gathered_bytes(&group->state, layout->units[unit].shard_size);
    if (layout->shards == 1)
        return;
    double seconds = price_ring(prices, layout->mesh, layout->sharding.gather,
                                (double)((layout->shards - 1) * shard));
    time->gather += seconds;
    if (is_block_unit(layout->table, unit) && group->gatherer.ring < layout->blocks)
        time->regather += seconds;
}

/* Of a reduce-scatter of that many terms from each rank. Narrowing reads as many in bf16 for the
 * sums, and first converts those that are wider. */
static Seconds scatter_seconds(const Prices *prices, const ParamGroup *group, Group over,
                               double terms, DType dtype) {
    const Mesh *mesh = group->layout.mesh;
    int ranks = mesh_group_size(mesh, over);
    double sent =
        terms * (double)dtype_size(reducer_sent_dtype(&group->reducer)) * (ranks - 1) / ranks;
    if (ranks == 1 || !mesh_group_narrows(mesh, over))
        return (Seconds){0, price_ring(prices, mesh, over, sent)};
    int64_t each = dtype_size(DTYPE_BF16) +
                   (dtype == DTYPE_BF16 ? 0 : dtype_size(dtype) + dtype_size(DTYPE_BF16));
    return (Seconds){terms * (double)each / prices->hardware->memory.state,
                     price_narrow_scatter(prices, mesh, over, sent)};
}

/* The share of a step's micro-batches whose gradients go by way of a buffer. */
static double buffered_share(const ParamGroup *group, int64_t terms, int64_t micro_batches) {
    int64_t buffered = micro_batches - reducer_direct_batches(&group->reducer, terms);
    return (double)max64(buffered, 0) / (double)micro_batches;
}

static void add_reductions(const Prices *prices, const ParamGroup *group, int unit, double buffered,
                           StateTime *time) {
    const Layout *layout = &group->layout;
    const Sharding *over = &layout->sharding;
    double elements = (double)layout->units[unit].shard_size;
    double shard = elements * (double)dtype_size(group->state.settings.gradient_dtype);
    Seconds scatter = scatter_seconds(prices, group, over->reduce, layout->shards * elements,
                                      reducer_written_dtype(&group->reducer, unit));
    /* An eager reduction reads the sum, and reads and writes the shard. */
    if (reducer_is_eager(&group->reducer, unit))
        seconds_add(&time->reduce, (Seconds){scatter.compute + buffered * 3 * shard /
                                                                   prices->hardware->memory.state,
                                             scatter.traffic});
    else
        time->finish += seconds_total(scatter);
    /* An all-reduce is a reduce-scatter and an all-gather, and narrowing then widens the sums. */
    Seconds replicas = scatter_seconds(prices, group, over->replicate, elements,
                                       group->state.settings.gradient_dtype);
    double gathered = elements * (double)dtype_size(reducer_sent_dtype(&group->reducer)) *
                      (layout->copies - 1) / layout->copies;
    double all_reduce = 2 * replicas.compute + replicas.traffic +
                        price_ring(prices, layout->mesh, over->replicate, gathered);
    time->finish += all_reduce;
    time->late += reducer_replicates_late(&group->reducer) ? all_reduce : 0;
    time->own_gradient_bytes += shard;
}

/* An offloaded state comes up and goes down in chunks, both ways at once, beside the updates. */
static Seconds update_seconds(const Prices *prices, const State *state, bool is_offloaded,
                              double elements, int pieces) {
    const Hardware *hardware = prices->hardware;
    double compute = 2 * pieces * hardware->operation_seconds +
                     elements * state_time_update_bytes(state) / hardware->memory.state;
    double one_way = is_offloaded ? price_offload(prices, elements * slot_bytes(state)) : 0;
    return (Seconds){compute, price_exposed(prices, one_way, compute) +
                                  price_exposed(prices, one_way, one_way)};
}

double state_time_of_element(const Prices *prices, const State *state, bool is_offloaded) {
    return seconds_total(update_seconds(prices, state, is_offloaded, 1, 0));
}

static void add_update(const Prices *prices, const ParamGroup *group, int unit, StateTime *time) {
    const Unit *own = &group->layout.units[unit];
    seconds_add(&time->update,
                update_seconds(prices, &group->state, group->state.settings.offload_optimizer,
                               (double)own->shard_size, own->end_piece - own->first_piece));
}

StateTime state_time(const Prices *prices, const ShardedModel *model, int unit,
                     int64_t micro_batches) {
    StateTime time = {0};
    int64_t terms = sharded_model_gradient_terms(model, unit);
    for (const ParamGroup *group = model->groups; group < model->groups + model->group_count;
         group++) {
        if (group->layout.units[unit].size == 0)
            continue;
        add_gathers(prices, group, unit, &time);
        if (!group->state.settings.trainable)
            continue;
        add_reductions(prices, group, unit, buffered_share(group, terms, micro_batches), &time);
        add_update(prices, group, unit, &time);
    }
    return time;
}
