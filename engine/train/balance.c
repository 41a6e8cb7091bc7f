#include "engine/train/balance.h"

#include <stdlib.h>

#include "base/memory.h"

enum { SCALE_SLOTS = FEED_SLOTS + 1 };

static int64_t bytes_of(int64_t doubles) {
    return doubles * (int64_t)sizeof(double);
}

void balance_lay_out(Balance *balance, const Feed *feed, int slots, Arena *arena) {
    const ShardedModel *model = feed->model;
    const ModelConfig *config = model->config;
    *balance = (Balance){0};
    if (model_expert_layers(config) == 0)
        return;
    int64_t size = config->layers * (1 + config->experts.count);
    *balance = (Balance){.model = model,
                         .sample_sequences = max64(feed->format.documents, 1),
                         .size = size,
                         .slots = slots,
                         .loads = NEW(LayerLoad, model_expert_layers(config))};
    balance->scale = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, bytes_of(1));
    balance->totals = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, bytes_of(size));
    balance->staged_scales = arena_take(arena, MEMORY_HOST, PURPOSE_LOSS, bytes_of(SCALE_SLOTS));
    balance->results = arena_take(arena, MEMORY_HOST, PURPOSE_LOSS, bytes_of(slots * size));
}

void balance_free(Balance *balance) {
    free(balance->loads);
    *balance = (Balance){0};
}

bool balance_is_trained(const Balance *balance) {
    return balance->model && balance->model->config->experts.balance_coefficient > 0;
}

RouterAccount balance_account(const Balance *balance) {
    return (RouterAccount){.balance_scale = balance->scale, .totals = balance->totals};
}

/* Of one layer's and one sequence's term in the loss. */
static double term_weight(const Balance *balance, StepSize size) {
    const ModelConfig *config = balance->model->config;
    return config->experts.balance_coefficient / model_expert_layers(config) /
           (double)(size.samples * balance->sample_sequences);
}

static void sum_over_ranks(const Balance *balance, double *values, int64_t count) {
    Collective *world = balance->model->parallel.mesh->groups[GROUP_WORLD];
    if (world)
        collective_all_reduce(world, DTYPE_F64, count, values);
}

void balance_begin_step(Balance *balance, const Feed *feed, StepSize size,
                        const Objective *objective) {
    const ShardedModel *model = balance->model;
    if (!model)
        return;
    Device *device = model->device;
    double *own = &balance->staged_scales[balance->steps_begun++ % SCALE_SLOTS];
    BatchCounts counts = feed_own_counts(feed);
    *own = term_weight(balance, size) *
           (objective->counts_samples ? counts.samples : counts.targets) /
           objective->nominal_count(size);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_DEVICE, balance->scale, own, sizeof *own});
    if (balance_is_trained(balance))
        sum_over_ranks(balance, balance->scale, 1);
    device->backend->zero(device, STREAM_COMPUTE, balance->totals, bytes_of(balance->size));
}

static double *result_of(const Balance *balance, int64_t step) {
    return balance->results + step % balance->slots * balance->size;
}

void balance_end_step(const Balance *balance, int64_t step) {
    if (!balance->model)
        return;
    Device *device = balance->model->device;
    sum_over_ranks(balance, balance->totals, balance->size);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_HOST, result_of(balance, step), balance->totals, bytes_of(balance->size)});
}

RoutingReport balance_report(const Balance *balance, int64_t step, StepSize size) {
    RoutingReport report = {.layers = balance->loads};
    const ModelConfig *config = balance->model ? balance->model->config : NULL;
    for (int layer = 0; config && layer < config->layers; layer++) {
        if (!model_has_experts(config, layer))
            continue;
        int64_t experts = config->experts.count;
        const double *term = result_of(balance, step) + layer * (1 + experts), *tokens = term + 1;
        double all = 0, most = 0;
        for (int64_t expert = 0; expert < experts; expert++) {
            all += tokens[expert];
            most = fmax(most, tokens[expert]);
            report.idle_experts += tokens[expert] == 0;
        }
        report.balance_loss += term_weight(balance, size) * *term;
        LayerLoad *load = &balance->loads[report.layer_count++];
        snprintf(load->key, sizeof load->key, "expert_load_%d", layer);
        load->load = all > 0 ? most * (double)experts / all : 0;
    }
    return report;
}
