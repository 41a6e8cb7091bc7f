#include "engine/plan/time/probe_sizes.h"

#include <stdlib.h>

#include "engine/plan/time/state_time.h"

/* A matmul's multiplications for each thread, and the threads beyond which it grows no further. */
enum { MULTIPLICATIONS = 1 << 28, MAX_THREADS = 8 };
enum { THIN_OUTPUTS = 64, MAX_LENGTH = 1024 };
/* The state of all copies, which is more than most caches hold, and a collective's part. */
enum { MAX_ELEMENTS = 1 << 22, MAX_PART = 1 << 19 };

/* The largest side is halved until the matmul is small enough. */
static void size_matmul(const TrainerConfig *config, int64_t budget, ProbeSizes *sizes) {
    const Strategy *strategy = &config->strategy;
    sizes->tokens =
        divide_up(strategy->micro_batch * trainer_sample_tokens(config), strategy->context);
    sizes->in = config->model->hidden;
    sizes->out =
        round_up(divide_up(max64(config->model->feed_forward, sizes->in), strategy->tensor), 16);
    while ((double)sizes->tokens * (double)sizes->in * (double)sizes->out > (double)budget) {
        int64_t *widest = sizes->in > sizes->out ? &sizes->in : &sizes->out;
        int64_t *largest = sizes->tokens > *widest ? &sizes->tokens : widest;
        *largest = round_up(*largest / 2, 16);
    }
    sizes->thin_out =
        min64(config->model->lora.rank ? config->model->lora.rank : THIN_OUTPUTS, THIN_OUTPUTS);
}

/* As many heads as fit the budget, in equal shares for the threads, and no more than a rank has. */
static int64_t heads_within(const TrainerConfig *config, int64_t heads, double flops_each,
                            int64_t budget) {
    const Strategy *strategy = &config->strategy;
    int64_t threads = config->device.threads, fit = (int64_t)((double)budget / flops_each);
    return min64(strategy->micro_batch * divide_up(heads, strategy->tensor * strategy->context),
                 max64(fit / threads, 1) * threads);
}

static void size_mixers(const TrainerConfig *config, int64_t budget, ProbeSizes *sizes) {
    const ModelConfig *model = config->model;
    AttentionSpec spec = model_layer(model, (int)model->layers - 1).attention;
    AttentionShape one = {.dtype = config->dtype,
                          .batch = 1,
                          .seq_len = min64(trainer_usual_length(config), MAX_LENGTH),
                          .heads = 1,
                          .head_size = spec.head_size,
                          .value_size = attention_value_size(&spec),
                          .dropout = (float)spec.dropout,
                          .soft_cap = (float)spec.soft_cap};
    one.heads = one.kv_heads = heads_within(config, spec.heads, attention_flops(&one, 0), budget);
    sizes->attention = attention_packed(one);
    if (!model_has_delta_layers(model))
        return;
    DeltaShape *delta = &sizes->delta;
    *delta = (DeltaShape){
        config->dtype,    1, one.seq_len, 1, 1, model->delta.key_size, model->delta.value_size,
        model->delta.taps};
    delta->key_heads = delta->value_heads =
        heads_within(config, model->delta.value_heads, delta_flops(delta), budget);
}

ProbeSizes probe_sizes(const TrainerConfig *config, int copies) {
    const Strategy *strategy = &config->strategy;
    int64_t trained = param_groups_trained_elements(&config->param_groups, config->table);
    int64_t own = divide_up(trained, strategy->shard * strategy->context * strategy->tensor *
                                         strategy->pipeline);
    ProbeSizes sizes = {.state = {.dtype = config->dtype,
                                  .state_dtype = config->state_dtype,
                                  .gradient_dtype = config->gradient_dtype},
                        .elements = min64(own, MAX_ELEMENTS / copies),
                        .part = copies > 1 ? 2 * MAX_PART / copies : 0};
    int64_t budget = MULTIPLICATIONS * min64(config->device.threads, MAX_THREADS);
    size_matmul(config, budget, &sizes);
    size_mixers(config, budget, &sizes);
    return sizes;
}

static ProbeWork linear_work(const ProbeSizes *sizes, int64_t outputs) {
    DType dtype = sizes->state.dtype;
    double tokens = (double)sizes->tokens, in = (double)sizes->in, out = (double)outputs;
    Load either = matmul_load(dtype, tokens, out, in, (double)dtype_size(dtype));
    Load gradient =
        matmul_load(dtype, out, in, tokens, 2 * (double)dtype_size(sizes->state.gradient_dtype));
    return (ProbeWork){3, {3 * either.flops, 2 * either.bytes + gradient.bytes}};
}

ProbeWork probe_work(const ProbeSizes *sizes, Probe probe) {
    const StateSettings *types = &sizes->state;
    State state = {.settings = *types,
                   .slot_count = 1 + MAX_OPTIMIZER_SLOTS,
                   .has_master = probe_has_master(sizes)};
    int64_t gated = sizes->tokens * sizes->out * dtype_size(types->dtype);
    switch (probe) {
    case PROBE_STATE:
        return (ProbeWork){2, {0, (double)sizes->elements * state_time_update_bytes(&state)}};
    case PROBE_MATMUL: return linear_work(sizes, sizes->out);
    case PROBE_THIN_MATMUL: return linear_work(sizes, sizes->thin_out);
    case PROBE_SWEEPS:
        return (ProbeWork){2, {0, (double)((GATED_FORWARD + GATED_BACKWARD) * gated)}};
    case PROBE_ATTENTION:
        return (ProbeWork){
            2,
            {(1 + ATTENTION_BACKWARD) *
                 attention_flops(&sizes->attention, hardware_find("cpu")->attention_keys),
             0}};
    case PROBE_DELTA: return (ProbeWork){2, {(1 + DELTA_BACKWARD) * delta_flops(&sizes->delta), 0}};
    case PROBE_LATENCY: return (ProbeWork){SMALL_COLLECTIVES, {0, 0}};
    case PROBE_BANDWIDTH:
        return (ProbeWork){LARGE_COLLECTIVES,
                           {0, (double)(LARGE_COLLECTIVES * sizes->part) * sizeof(float)}};
    case PROBE_COUNT: break;
    }
    abort();
}
