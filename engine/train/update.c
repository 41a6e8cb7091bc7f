#include "engine/train/update.h"

#include <assert.h>

#include "kernels/span.h"

/* Large enough for a copy to reach the bus's speed. A small state is still cut in several. */
enum { MAX_CHUNK = 1 << 23, MIN_CHUNKS = 8 };

static bool is_offloaded(const State *state, int slot) {
    return state->slots[slot].memory == MEMORY_HOST;
}

static void lay_out_offload(UpdatedGroup *group, Arena *arena) {
    const State *state = group->state;
    for (OffloadBuffer *buffer = group->buffers; buffer < group->buffers + 2; buffer++) {
        for (int slot = 0; slot < state->slot_count; slot++)
            if (is_offloaded(state, slot))
                buffer->slots[slot] =
                    arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER,
                               group->chunk * dtype_size(state->slots[slot].dtype));
        buffer->arrived = arena_event(arena, false);
        buffer->updated = arena_event(arena, false);
        buffer->left = arena_event(arena, false);
    }
}

/* Of one of the model's groups, which are not all the grouping's. NULL if nothing in it trains. */
static const Optimizer *optimizer_of(const ParamGrouping *trained, const TensorTable *table,
                                     int group) {
    for (int i = 0; i < table->count; i++)
        if (table->tensors[i].group == group)
            return trained->optimizers[trained->group_of[i]];
    return NULL;
}

static bool is_on_this_rank(const UpdatedGroup *group) {
    return group->state->layout->size > 0;
}

/* Does nothing for an optimizer that it has. */
static void add_rule(Updater *updater, const Optimizer *optimizer, Arena *arena) {
    for (int i = 0; i < updater->rule_count; i++)
        if (updater->rules[i].optimizer == optimizer)
            return;
    OptimizerStates states = {0};
    for (int i = 0; i < updater->group_count; i++)
        if (updater->groups[i].optimizer == optimizer)
            states.items[states.count++] = updater->groups[i].state;
    assert(updater->rule_count < MAX_UPDATE_RULES);
    updater->rules[updater->rule_count++] =
        (UpdateRule){optimizer, optimizer->lay_out ? optimizer->lay_out(&states, arena) : NULL};
}

void updater_lay_out(Updater *updater, const UpdateSettings *settings, const ParamGrouping *trained,
                     const ShardedModel *model, const Statistics *statistics, Arena *arena) {
    *updater = (Updater){
        .settings = *settings,
        .options = trained->options,
        .statistics = statistics,
        .totals = arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, sizeof(StepTotals)),
        .step_state = arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, sizeof(StepState))};
    for (int i = 0; i < model->group_count; i++) {
        const Optimizer *optimizer = optimizer_of(trained, &model->table, i);
        if (!optimizer)
            continue;
        UpdatedGroup *group = &updater->groups[updater->group_count++];
        *group = (UpdatedGroup){.state = &model->groups[i].state, .optimizer = optimizer};
        group->chunk =
            min64(MAX_CHUNK, round_up(divide_up(group->state->layout->size, MIN_CHUNKS), 128));
        if (is_on_this_rank(group) && group->state->settings.offload_optimizer)
            lay_out_offload(group, arena);
    }
    for (int i = 0; i < updater->group_count; i++)
        add_rule(updater, updater->groups[i].optimizer, arena);
}

void updater_free(Updater *updater) {
    for (const UpdateRule *rule = updater->rules; rule < updater->rules + updater->rule_count;
         rule++)
        if (rule->optimizer->free)
            rule->optimizer->free(rule->workspace);
    *updater = (Updater){0};
}

/* A moving scale goes on from where a checkpoint has left it. */
static LossScale first_loss_scale(double wanted, LossScale saved) {
    if (wanted != AUTO)
        return (LossScale){.value = (float)wanted};
    return saved.value > 0 ? saved : (LossScale){.value = FIRST_LOSS_SCALE};
}

const float *updater_loss_scale(const Updater *updater) {
    return updater->settings.loss_scale != 0 ? &updater->step_state->loss_scale.value : NULL;
}

Status updater_start(Updater *updater, const StepState *counts) {
    const State *state = updater->groups[0].state;
    Device *device = state->device;
    StepState *staged = (StepState *)state->settings.staging;
    *staged = *counts;
    staged->loss_scale = first_loss_scale(updater->settings.loss_scale, counts->loss_scale);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_DEVICE, updater->step_state, staged, sizeof *staged});
    device->backend->zero(device, STREAM_COMPUTE, updater->totals, sizeof(StepTotals));
    return device_wait_stream(device, STREAM_COMPUTE);
}

static void *gradient_at(const State *state, int64_t offset) {
    return dtype_at(state->settings.gradient_dtype, state->gradients, offset);
}

static void add_squares(const State *state, StepTotals *totals) {
    const Layout *layout = state->layout;
    for (const Piece *piece = layout->pieces; piece < layout->pieces + layout->piece_count; piece++)
        if (piece_is_counted(layout, piece))
            state->device->backend->square_sum(
                state->device, &(SquareSum){state->settings.gradient_dtype, piece->region.count,
                                            gradient_at(state, piece->offset), totals});
}

void updater_clip(const Updater *updater, double nominal_count, int named_sums) {
    const UpdateSettings *settings = &updater->settings;
    Device *device = updater->groups[0].state->device;
    Collective *world = updater->groups[0].state->layout->mesh->groups[GROUP_WORLD];
    for (int i = 0; i < updater->group_count; i++)
        add_squares(updater->groups[i].state, updater->totals);
    if (world)
        collective_all_reduce(world, DTYPE_F64, step_totals_values(named_sums), updater->totals);
    device->backend->step_decide(device,
                                 &(StepDecide){.totals = updater->totals,
                                               .state = updater->step_state,
                                               .nominal_targets = nominal_count,
                                               .clip = settings->clip,
                                               .beta1 = settings->optimizer.beta1,
                                               .beta2 = settings->optimizer.beta2,
                                               .spike_factor = settings->spike_factor,
                                               .moves_loss_scale = settings->loss_scale == AUTO});
}

/* One sweep over a group's state. */
typedef struct {
    const Updater *updater;
    const UpdateRule *rule;
    const UpdatedGroup *group;
    double lr;
    uint64_t key;
    bool prepares; /* rather than updates */
} GroupUpdate;

/* Updates the state's elements from `first` to `end`; those that are offloaded are in `buffer`. */
static void update_range(const GroupUpdate *update, const OffloadBuffer *buffer, int64_t first,
                         int64_t end) {
    const Updater *updater = update->updater;
    const State *state = update->group->state;
    const Layout *layout = state->layout;
    for (const Piece *whole = layout->pieces; whole < layout->pieces + layout->piece_count;
         whole++) {
        int64_t from = max64(first, whole->offset),
                to = min64(end, whole->offset + whole->region.count);
        if (from >= to)
            continue;
        Piece piece = piece_slice(whole, from - whole->offset, to - from);
        const ParamOptions *options = &updater->options[piece.tensor];
        OptimizerInput input = {
            .state = state,
            .piece = piece,
            .weights =
                state->has_master ? dtype_at(state->settings.dtype, state->weights, from) : NULL,
            .gradient = gradient_at(state, from),
            .step = updater->step_state,
            .settings = updater->settings.optimizer,
            .lr = update->lr * options->lr_factor,
            .weight_decay = options->weight_decay,
            .rounding = piece_rounding(layout, &piece, update->key),
            .workspace = update->rule->workspace};
        for (int slot = 0; slot < state->slot_count; slot++) {
            DType dtype = state->slots[slot].dtype;
            input.slots[slot] = is_offloaded(state, slot)
                                    ? dtype_at(dtype, buffer->slots[slot], from - first)
                                    : dtype_at(dtype, state->slots[slot].data, from);
        }
        if (update->prepares) {
            update->group->optimizer->prepare(&input);
            continue;
        }
        update->group->optimizer->update(&input);
        statistics_add(updater->statistics, state, &piece, input.slots);
    }
}

static const OffloadBuffer *buffer_of(const UpdatedGroup *group, int64_t first) {
    return &group->buffers[first / group->chunk % 2];
}

/* A chunk always uses the same buffer, so waiting for the buffer also orders its host memory. */
static void move_chunk(const GroupUpdate *update, int64_t first, CopyDirection direction) {
    const UpdatedGroup *group = update->group;
    SlotUse use = update->prepares ? group->optimizer->prepares : group->optimizer->updates;
    const State *state = group->state;
    Device *device = state->device;
    const OffloadBuffer *buffer = buffer_of(group, first);
    bool leaving = direction == COPY_TO_HOST;
    Stream stream = leaving ? STREAM_DOWNLOAD : STREAM_UPLOAD;
    device->backend->wait(device, stream, leaving ? buffer->updated : buffer->left);
    span_begin_at(device, stream, (WorkSpan){COST_UNSAID, "optimizer state", NO_INDEX});
    for (int slot = 0; slot < state->slot_count; slot++) {
        if (!is_offloaded(state, slot) || !((leaving ? use.writes : use.reads) >> slot & 1))
            continue;
        DType dtype = state->slots[slot].dtype;
        void *host = dtype_at(dtype, state->slots[slot].data, first), *here = buffer->slots[slot];
        int64_t bytes = min64(group->chunk, state->layout->size - first) * dtype_size(dtype);
        device->backend->copy(
            device, stream,
            &(Copy){direction, leaving ? host : here, leaving ? here : host, bytes});
    }
    span_end_at(device, stream);
    device->backend->record(device, stream, leaving ? buffer->left : buffer->arrived);
}

static void update_offloaded(const GroupUpdate *update) {
    const UpdatedGroup *group = update->group;
    Device *device = group->state->device;
    int64_t size = group->state->layout->size, chunk = group->chunk;
    move_chunk(update, 0, COPY_TO_DEVICE);
    for (int64_t first = 0; first < size; first += chunk) {
        const OffloadBuffer *buffer = buffer_of(group, first);
        if (first + chunk < size)
            move_chunk(update, first + chunk, COPY_TO_DEVICE);
        device->backend->wait(device, STREAM_COMPUTE, buffer->arrived);
        update_range(update, buffer, first, first + chunk);
        device->backend->record(device, STREAM_COMPUTE, buffer->updated);
        move_chunk(update, first, COPY_TO_HOST);
    }
    device->backend->wait(device, STREAM_COMPUTE, buffer_of(group, size - 1)->left);
}

/* It prepares in the chunks that offloading has, so that sums get the same bits either way. */
static void update_resident(const GroupUpdate *update) {
    const UpdatedGroup *group = update->group;
    int64_t size = group->state->layout->size, step = update->prepares ? group->chunk : size;
    for (int64_t first = 0; first < size; first += step)
        update_range(update, group->buffers, first, first + step);
}

/* Over all of the rule's groups. */
static void sweep(GroupUpdate update) {
    const Updater *updater = update.updater;
    for (int i = 0; i < updater->group_count; i++) {
        const UpdatedGroup *group = update.group = &updater->groups[i];
        if (group->optimizer != update.rule->optimizer || !is_on_this_rank(group))
            continue;
        if (group->state->settings.offload_optimizer)
            update_offloaded(&update);
        else
            update_resident(&update);
    }
}

void updater_apply(const Updater *updater, double lr, uint64_t key) {
    for (const UpdateRule *rule = updater->rules; rule < updater->rules + updater->rule_count;
         rule++) {
        const Optimizer *optimizer = rule->optimizer;
        if (optimizer->begin)
            optimizer->begin(rule->workspace);
        if (optimizer->prepare)
            sweep((GroupUpdate){updater, rule, .lr = lr, .key = key, .prepares = true});
        if (optimizer->combine)
            optimizer->combine(rule->workspace);
        sweep((GroupUpdate){updater, rule, .lr = lr, .key = key, .prepares = false});
    }
}
