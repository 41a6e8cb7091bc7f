#include "engine/plan/time/probes.h"

#include <stdlib.h>

#include "base/clock.h"

enum { MIN_ROUNDS = 3, MAX_ROUNDS = 15 };

/* Inputs are never written, so that every round sees the same values. */
typedef struct {
    const ProbeSizes *sizes;
    Device *device;
    Collective *peers;
    void *in[2], *out[2];    /* activations */
    void *weight, *d_weight; /* [out, in] */
    float *log_sum_exp, *parts;
    AdamW update;
    StepTotals *totals;
} Bench;

/* Of values from -1/2 to 1/2, since zeros and NaNs may take other paths. */
static void *take(Arena *arena, DType dtype, int64_t count) {
    enum { PERIOD = 509 };
    char *buffer = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE, count * dtype_size(dtype));
    float values[PERIOD];
    for (int i = 0; i < PERIOD; i++)
        values[i] = (float)(i * i % PERIOD + 1) / PERIOD - 0.5f;
    int64_t bytes = count * dtype_size(dtype), filled = min64(count, PERIOD) * dtype_size(dtype);
    if (buffer)
        dtype_from_floats(dtype, buffer, values, min64(count, PERIOD));
    for (; buffer && filled < bytes; filled *= 2)
        memcpy(buffer + filled, buffer, (size_t)min64(filled, bytes - filled));
    return buffer;
}

static AdamW take_update(Arena *arena, const ProbeSizes *sizes) {
    static const StepState step = {.gradient_scale = 1, .correction1 = 1, .correction2 = 1};
    const StateSettings *types = &sizes->state;
    int64_t count = sizes->elements;
    AdamW op = {.state_dtype = types->state_dtype,
                .weight_dtype = types->dtype,
                .gradient_dtype = types->gradient_dtype,
                .count = count,
                .master = take(arena, types->state_dtype, count),
                .first = take(arena, types->state_dtype, count),
                .second = take(arena, types->state_dtype, count),
                .weight = probe_has_master(sizes) ? take(arena, types->dtype, count) : NULL,
                .gradient = take(arena, types->gradient_dtype, count),
                .state = &step,
                .lr = 1e-4,
                .beta1 = 0.9,
                .beta2 = 0.95,
                .epsilon = 1e-8,
                .rounding = {.box_columns = 1, .tensor_columns = 1}};
    if (op.second)
        memset(op.second, 0, (size_t)(count * dtype_size(types->state_dtype)));
    return op;
}

static Status lay_out(Bench *bench, Arena *arena) {
    const ProbeSizes *sizes = bench->sizes;
    const AttentionShape *attention = &sizes->attention;
    DType dtype = sizes->state.dtype;
    int64_t outputs = max64(sizes->out, sizes->thin_out);
    int64_t most =
        max64(sizes->tokens * max64(sizes->in, 2 * outputs),
              attention->seq_len * max64(attention->q_stride, delta_channels(&sizes->delta)));
    for (int i = 0; i < 2; i++) {
        bench->in[i] = take(arena, dtype, most);
        bench->out[i] = take(arena, dtype, most);
    }
    bench->weight = take(arena, dtype, outputs * sizes->in);
    bench->d_weight = take(arena, sizes->state.gradient_dtype, outputs * sizes->in);
    bench->log_sum_exp =
        take(arena, DTYPE_F32,
             attention->seq_len * max64(attention->heads, 2 * sizes->delta.value_heads));
    bench->parts =
        bench->peers ? take(arena, DTYPE_F32, (bench->peers->size + 1) * sizes->part) : NULL;
    bench->totals = take(arena, DTYPE_F32, sizeof(StepTotals) / sizeof(float));
    bench->update = take_update(arena, sizes);
    Workload workload = {.dtype = dtype, .delta = sizes->delta, .norm_width = sizes->in};
    workload_add_attention(&workload, attention);
    void *workspace =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE,
                   arena->backend->workspace_bytes(&bench->device->settings, &workload));
    TRY(device_check(bench->device));
    return arena->backend->prepare(bench->device, &workload, workspace);
}

static void run_linear(const Bench *bench, int64_t out) {
    const StateSettings *types = &bench->sizes->state;
    DType dtype = types->dtype;
    int64_t tokens = bench->sizes->tokens, in = bench->sizes->in;
    MatmulOperand x = {bench->in[0], dtype, in, false, NULL},
                  d_y = {bench->in[1], dtype, out, false, NULL};
    MatmulOperand weight = {bench->weight, dtype, in, true, NULL};
    void (*matmul)(Device *, const Matmul *) = bench->device->backend->matmul;
    matmul(bench->device,
           &(Matmul){tokens, out, in, x, weight, bench->out[0], dtype, out, .accumulate = false});
    weight.transposed = false;
    matmul(bench->device,
           &(Matmul){tokens, in, out, d_y, weight, bench->out[1], dtype, in, .accumulate = false});
    d_y.transposed = true;
    matmul(bench->device, &(Matmul){out, in, tokens, d_y, x, bench->d_weight, types->gradient_dtype,
                                    in, .accumulate = true});
}

static void run_sweeps(const Bench *bench) {
    const ProbeSizes *sizes = bench->sizes;
    Swiglu op = {sizes->state.dtype, sizes->tokens, sizes->out,    bench->in[0],
                 bench->out[0],      bench->in[1],  bench->out[1], .gate = GATE_SILU};
    bench->device->backend->swiglu_forward(bench->device, &op);
    bench->device->backend->swiglu_backward(bench->device, &op);
}

static void run_attention(const Bench *bench) {
    Attention op = {.shape = bench->sizes->attention,
                    .out = bench->out[0],
                    .log_sum_exp = bench->log_sum_exp,
                    .d_out = bench->in[1]};
    attention_point_into(&op, bench->in[0], bench->out[1]);
    bench->device->backend->attention_forward(bench->device, &op);
    bench->device->backend->attention_backward(bench->device, &op);
}

static void run_delta(const Bench *bench) {
    const DeltaShape *shape = &bench->sizes->delta;
    DeltaRule op = {.shape = *shape,
                    .gate_stride = shape->value_heads,
                    .qkv = bench->in[0],
                    .a = bench->in[1],
                    .b = bench->in[1],
                    .a_log = bench->in[1],
                    .dt_bias = bench->in[1],
                    .out = bench->out[0],
                    .d_out = bench->in[1],
                    .d_qkv = bench->out[1],
                    .d_a = bench->log_sum_exp,
                    .d_b = bench->log_sum_exp + shape->seq_len * shape->value_heads};
    if (shape->value_heads == 0)
        return;
    bench->device->backend->delta_rule_forward(bench->device, &op);
    bench->device->backend->delta_rule_backward(bench->device, &op);
}

static void run_update(const Bench *bench) {
    const AdamW *op = &bench->update;
    bench->device->backend->square_sum(
        bench->device, &(SquareSum){op->gradient_dtype, op->count, op->gradient, bench->totals});
    bench->device->backend->adamw(bench->device, op);
}

/* Gathers and reductions in turn. */
static void run_collectives(const Bench *bench, int count, int64_t part) {
    Collective *peers = bench->peers;
    for (int i = 0; peers && i < count; i += 2) {
        float *own = bench->parts + peers->rank * part, *sum = bench->parts + peers->size * part;
        collective_all_gather(peers, DTYPE_F32, part, own, bench->parts);
        collective_reduce_scatter(peers, DTYPE_F32, part, bench->parts, sum);
    }
}

static void run(const Bench *bench, Probe probe) {
    switch (probe) {
    case PROBE_STATE: run_update(bench); break;
    case PROBE_MATMUL: run_linear(bench, bench->sizes->out); break;
    case PROBE_THIN_MATMUL: run_linear(bench, bench->sizes->thin_out); break;
    case PROBE_SWEEPS: run_sweeps(bench); break;
    case PROBE_ATTENTION: run_attention(bench); break;
    case PROBE_DELTA: run_delta(bench); break;
    case PROBE_LATENCY: run_collectives(bench, SMALL_COLLECTIVES, 1); break;
    case PROBE_BANDWIDTH: run_collectives(bench, LARGE_COLLECTIVES, bench->sizes->part); break;
    case PROBE_COUNT: break;
    }
}

/* Waits for the other ranks, and gives the mean of their clocks, so that all stop alike. */
static double meet(const Bench *bench, double began) {
    double seconds = clock_now() - began;
    if (!bench->peers)
        return seconds;
    collective_all_reduce(bench->peers, DTYPE_F64, 1, &seconds);
    return seconds / bench->peers->size;
}

static int compare_seconds(const void *one, const void *other) {
    double a = *(const double *)one, b = *(const double *)other;
    return (a > b) - (a < b);
}

/* The first round builds the libraries' plans, and does not count. */
static void time_rounds(const Bench *bench, double budget, double seconds[PROBE_COUNT]) {
    double times[PROBE_COUNT][1 + MAX_ROUNDS], began = clock_now(), spent = 0;
    int rounds = 0;
    for (; rounds <= MAX_ROUNDS && (rounds <= MIN_ROUNDS || spent < budget); rounds++)
        for (Probe probe = 0; probe < PROBE_COUNT; probe++) {
            if (probe == PROBE_LATENCY)
                spent = meet(bench, began);
            double before = clock_now();
            run(bench, probe);
            times[probe][rounds] = clock_now() - before;
        }
    for (Probe probe = 0; probe < PROBE_COUNT; probe++) {
        qsort(&times[probe][1], (size_t)rounds - 1, sizeof(double), compare_seconds);
        seconds[probe] = times[probe][rounds / 2];
    }
}

Status probes_time(Device *device, Collective *peers, const ProbeSizes *sizes, double budget,
                   double seconds[PROBE_COUNT]) {
    Arena arena = {.backend = device->backend, .device = device};
    Bench bench = {.sizes = sizes, .device = device, .peers = peers};
    Status status = lay_out(&bench, &arena);
    if (status == OK) {
        time_rounds(&bench, budget, seconds);
        status = device_check(device);
    }
    arena_free(&arena);
    return status;
}
