#include "models/layers/mixers/gated_delta.h"

/* Of the input layer. */
enum { PART_Q, PART_K, PART_V, PART_Z, PART_B, PART_A, PART_COUNT };

/* Files have q, k and v in one tensor, of which a tensor rank takes its heads of each. */
static void declare_fused(const BlockScope *scope, const DeltaSpec *spec, BlockTensor role,
                          int64_t columns, int *tensors) {
    for (int part = PART_Q; part <= PART_V; part++)
        tensors[part] = scope_declare(
            scope, role,
            (Tensor){.rows = part == PART_V ? spec->value_heads * spec->value_size
                                            : spec->key_heads * spec->key_size,
                     .columns = columns,
                     .split = SPLIT_ROWS,
                     .follows = part > PART_Q,
                     .in_hf = {.parts = 3, .part = part, .depthwise = role == BLOCK_DELTA_CONV}});
}

GatedDelta gated_delta_declare(const BlockScope *scope, DeltaSpec spec) {
    const ModelConfig *config = scope->at->config;
    int64_t values = spec.value_heads * spec.value_size;
    int inputs[PART_COUNT], filters[PART_Z];
    declare_fused(scope, &spec, BLOCK_DELTA_QKV, config->hidden, inputs);
    Tensor gate = {.rows = values, .columns = config->hidden, .split = SPLIT_ROWS, .follows = true};
    inputs[PART_Z] = scope_declare(scope, BLOCK_DELTA_Z, gate);
    gate.rows = spec.value_heads;
    inputs[PART_B] = scope_declare(scope, BLOCK_DELTA_B, gate);
    inputs[PART_A] = scope_declare(scope, BLOCK_DELTA_A, gate);
    int output =
        scope_declare(scope, BLOCK_DELTA_OUTPUT,
                      (Tensor){.rows = config->hidden, .columns = values, .split = SPLIT_COLUMNS});
    declare_fused(scope, &spec, BLOCK_DELTA_CONV, spec.taps, filters);

    GatedDelta delta = {.layer = scope->layer,
                        .spec = spec,
                        .convolution = filters[PART_Q],
                        .norm_epsilon = (float)config->norm_epsilon};
    Tensor by_head = {.rows = spec.value_heads, .split = SPLIT_ROWS, .in_hf.bare = true};
    delta.dt_bias = scope_declare(scope, BLOCK_DELTA_DT_BIAS, by_head);
    by_head.is_log_rate = true;
    delta.a_log = scope_declare(scope, BLOCK_DELTA_A_LOG, by_head);
    delta.norm = scope_declare(scope, BLOCK_DELTA_NORM, (Tensor){.rows = spec.value_size});
    delta.input = scope_linear(scope, inputs, NULL, PART_COUNT);
    delta.output = scope_linear(scope, &output, NULL, 1);
    delta.spec.key_heads /= scope->at->mesh->size[AXIS_TENSOR];
    delta.spec.value_heads /= scope->at->mesh->size[AXIS_TENSOR];
    return delta;
}

DeltaShape gated_delta_shape(const GatedDelta *delta, DType dtype, int64_t rows, int64_t seq_len) {
    const DeltaSpec *spec = &delta->spec;
    return (DeltaShape){.dtype = dtype,
                        .batch = rows,
                        .seq_len = seq_len,
                        .key_heads = spec->key_heads,
                        .value_heads = spec->value_heads,
                        .key_size = spec->key_size,
                        .value_size = spec->value_size,
                        .taps = spec->taps};
}

void gated_delta_need_bytes(const GatedDelta *delta, const PassSize *size,
                            int64_t bytes[SAVED_COUNT]) {
    int64_t column = size->rows * size->seq_len * dtype_size(size->dtype);
    saved_need(bytes, SAVED_QKV, column * delta->input.out);
    saved_need(bytes, SAVED_CONVOLVED, column * delta->input.parts[PART_Z].first);
    saved_need(bytes, SAVED_RAW_HEADS, column * delta->output.in);
    saved_need(bytes, SAVED_UNGATED, column * delta->output.in);
    saved_need(bytes, SAVED_ATTENDED, column * delta->output.in);
}

/* The cache holds the rule's states, and then the tail: the input layer's last rows, which the next
 * pass's convolution reaches back to. */

static int64_t state_bytes(const DeltaSpec *spec) {
    return spec->value_heads * spec->key_size * spec->value_size * (int64_t)sizeof(float);
}

int64_t gated_delta_cache_bytes(const GatedDelta *delta, DType dtype) {
    return state_bytes(&delta->spec) +
           (delta->spec.taps - 1) * delta->input.out * dtype_size(dtype);
}

/* These two are NULL without a cache. */

static float *state_of(const GatedDelta *delta, const Pass *pass) {
    return pass->scratch->caches ? pass->scratch->caches[delta->layer] : NULL;
}

static void *tail_of(const GatedDelta *delta, const Pass *pass) {
    return pass->scratch->caches ? (char *)state_of(delta, pass) + state_bytes(&delta->spec) : NULL;
}

/* A row at a time, since a short pass moves some of them within the tail. */
static void update_tail(const GatedDelta *delta, const Pass *pass, const char *projected) {
    int64_t rows = delta->spec.taps - 1, bytes = delta->input.out * dtype_size(pass->dtype);
    char *tail = tail_of(delta, pass);
    for (int64_t row = 0; tail && row < rows; row++) {
        int64_t token = pass->tokens - rows + row;
        const char *from = token < 0 ? tail + (rows + token) * bytes : projected + token * bytes;
        pass->device->backend->copy(pass->device, STREAM_COMPUTE,
                                    &(Copy){COPY_ON_DEVICE, tail + row * bytes, from, bytes});
    }
}

/* A part's columns of the input layer's result, or of its gradient. */
static void *columns_of(const GatedDelta *delta, const Pass *pass, void *rows, int part) {
    return dtype_at(pass->dtype, rows, delta->input.parts[part].first);
}

/* Each of these four is an operation's arguments for a forward pass. */

static Convolution convolution_of(const GatedDelta *delta, const Params *params, const Pass *pass,
                                  const BlockBuffers *saved) {
    const MicroBatch *batch = &pass->batch;
    return (Convolution){.shape =
                             gated_delta_shape(delta, pass->dtype, batch->rows, batch->seq_len),
                         .stride = delta->input.out,
                         .x = saved->buffers[SAVED_QKV],
                         .weight = params_weight(params, delta->convolution),
                         .before = tail_of(delta, pass),
                         .out = saved->buffers[SAVED_CONVOLVED],
                         .documents = batch->documents};
}

static DeltaRule rule_of(const GatedDelta *delta, const Params *params, const Pass *pass,
                         const BlockBuffers *saved) {
    const MicroBatch *batch = &pass->batch;
    return (DeltaRule){.shape = gated_delta_shape(delta, pass->dtype, batch->rows, batch->seq_len),
                       .gate_stride = delta->input.out,
                       .qkv = saved->buffers[SAVED_CONVOLVED],
                       .a = columns_of(delta, pass, saved->buffers[SAVED_QKV], PART_A),
                       .b = columns_of(delta, pass, saved->buffers[SAVED_QKV], PART_B),
                       .a_log = params_weight(params, delta->a_log),
                       .dt_bias = params_weight(params, delta->dt_bias),
                       .state = state_of(delta, pass),
                       .out = saved->buffers[SAVED_UNGATED],
                       .documents = batch->documents};
}

static HeadNorm norm_of(const GatedDelta *delta, const Params *params, const Pass *pass,
                        const BlockBuffers *saved) {
    return (HeadNorm){.dtype = pass->dtype,
                      .tokens = pass->tokens,
                      .heads = delta->spec.value_heads,
                      .stride = delta->output.in,
                      .head_size = delta->spec.value_size,
                      .epsilon = delta->norm_epsilon,
                      .x = saved->buffers[SAVED_UNGATED],
                      .saved = saved->buffers[SAVED_RAW_HEADS],
                      .weight = params_weight(params, delta->norm)};
}

static OutputGate gate_of(const GatedDelta *delta, const Pass *pass, const BlockBuffers *saved) {
    return (OutputGate){.dtype = pass->dtype,
                        .tokens = pass->tokens,
                        .width = delta->output.in,
                        .gate_stride = delta->input.out,
                        .silu = true,
                        .x = saved->buffers[SAVED_UNGATED],
                        .gate = columns_of(delta, pass, saved->buffers[SAVED_QKV], PART_Z),
                        .out = saved->buffers[SAVED_ATTENDED]};
}

const void *gated_delta_forward(const GatedDelta *delta, const Params *params, const Pass *pass,
                                const void *normed, const BlockBuffers *saved) {
    Device *device = pass->device;
    const Backend *backend = device->backend;
    Convolution convolution = convolution_of(delta, params, pass, saved);
    DeltaRule rule = rule_of(delta, params, pass, saved);
    HeadNorm norm = norm_of(delta, params, pass, saved);
    OutputGate gate = gate_of(delta, pass, saved);
    if (rule.state && pass->batch.first_position == 0)
        backend->zero(device, STREAM_COMPUTE, rule.state,
                      gated_delta_cache_bytes(delta, pass->dtype));
    linear_forward(&delta->input, params, pass, pass->tokens, normed, saved->buffers[SAVED_QKV]);
    backend->convolution_forward(device, &convolution);
    update_tail(delta, pass, convolution.x);
    backend->delta_rule_forward(device, &rule);
    backend->head_norm_forward(device, &norm);
    backend->output_gate_forward(device, &gate);
    return gate.out;
}

void gated_delta_recompute(const GatedDelta *delta, const Params *params, const Pass *pass,
                           const BlockBuffers *saved) {
    Convolution convolution = convolution_of(delta, params, pass, saved);
    pass->device->backend->convolution_forward(pass->device, &convolution);
}

const void *gated_delta_backward(const GatedDelta *delta, const Params *params, const Pass *pass,
                                 void *d_attended, const BlockBuffers *saved) {
    Device *device = pass->device;
    const Backend *backend = device->backend;
    void *d_projected = pass->scratch->d_qkv;

    OutputGate gate = gate_of(delta, pass, saved);
    gate.d_x = d_attended;
    gate.d_gate = columns_of(delta, pass, d_projected, PART_Z);
    backend->output_gate_backward(device, &gate);

    HeadNorm norm = norm_of(delta, params, pass, saved);
    Gradient d_weight = params_vector_gradient(params, delta->norm);
    norm.x = d_attended;
    norm.d_weight = d_weight.data;
    norm.gradient_dtype = d_weight.dtype;
    norm.accumulate = d_weight.accumulate;
    backend->head_norm_backward(device, &norm);

    DeltaRule rule = rule_of(delta, params, pass, saved);
    rule.d_out = d_attended;
    rule.d_qkv = saved->buffers[SAVED_CONVOLVED];
    rule.d_a = columns_of(delta, pass, d_projected, PART_A);
    rule.d_b = columns_of(delta, pass, d_projected, PART_B);
    rule.d_a_log = params_gradient(params, delta->a_log);
    rule.d_dt_bias = params_gradient(params, delta->dt_bias);
    backend->delta_rule_backward(device, &rule);

    Convolution convolution = convolution_of(delta, params, pass, saved);
    convolution.d_out = rule.d_qkv;
    convolution.d_x = d_projected;
    convolution.d_weight = params_gradient(params, delta->convolution);
    backend->convolution_backward(device, &convolution);
    return d_projected;
}
