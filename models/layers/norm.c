#include "models/layers/norm.h"

Norm norm_declare(const Declaration *at, const char *prefix, const char *module, EncoderHead head) {
    const ModelConfig *config = at->config;
    Tensor vector = norm_weight(config, config->hidden);
    vector.head = head;
    Norm norm = {.weight = declare_tensor(at, prefix, module, vector),
                 .bias = NO_TENSOR,
                 .epsilon = (float)config->norm_epsilon};
    if (config->norm == MODEL_NORM_LAYER)
        norm.bias = declare_tensor(at, prefix, module, bias_of(vector));
    return norm;
}

int64_t norm_scale_bytes(const Norm *norm, int64_t own_tokens) {
    return (norm->bias == NO_TENSOR ? 1 : 2) * own_tokens * (int64_t)sizeof(float);
}

Norm norm_feeding(const Norm *norm, const Pass *pass, const Linear *linear, Fp8Operand operand) {
    Norm own = *norm;
    if (norm->weight != NO_TENSOR && pass->own_count == pass->tokens)
        own.amax = fp8_claim_amax(linear, pass, operand);
    return own;
}

static float *means_of(const Norm *norm, const Pass *pass, NormBuffers kept) {
    return norm->bias == NO_TENSOR ? NULL : kept.scale + pass->share;
}

/* Into `out`, [own, hidden]. */
static void normalise(const Norm *norm, const Params *params, const Pass *pass, Hidden hidden,
                      NormBuffers kept, void *out) {
    if (norm->weight == NO_TENSOR) {
        if (hidden.branch)
            hidden_add(pass, hidden, kept.input);
        pass_copy_own_rows(pass, out, kept.input);
        return;
    }
    pass->device->backend->norm_forward(
        pass->device, &(NormForward){.dtype = pass->dtype,
                                     .tokens = pass->own_count,
                                     .width = pass->hidden,
                                     .epsilon = norm->epsilon,
                                     .in = hidden.residual,
                                     .branch = hidden.branch,
                                     .weight = params_weight(params, norm->weight),
                                     .sum = kept.input,
                                     .out = out,
                                     .inverse_rms = kept.scale,
                                     .mean = means_of(norm, pass, kept),
                                     .bias = params_weight(params, norm->bias),
                                     .plus_one = params_plus_one(params, norm->weight),
                                     .amax = norm->amax,
                                     .dropout = hidden.dropout});
}

void own_norm_forward(const Norm *norm, const Params *params, const Pass *pass, Hidden hidden,
                      NormBuffers kept) {
    if (!hidden.residual || !hidden.branch)
        hidden = hidden_add(pass, hidden, kept.input);
    normalise(norm, params, pass, hidden, kept, pass_own_rows(pass, kept.normed));
}

void norm_forward(const Norm *norm, const Params *params, const Pass *pass, Hidden hidden,
                  NormBuffers kept) {
    own_norm_forward(norm, params, pass, hidden, kept);
    pass_exchange(pass, EXCHANGE_GATHER, kept.normed, false);
}

void norm_recompute(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept) {
    normalise(norm, params, pass, (Hidden){.residual = kept.input}, kept,
              pass_own_rows(pass, kept.normed));
    if (!norm->own_only)
        pass_exchange(pass, EXCHANGE_GATHER, kept.normed, true);
}

void norm_rows_forward(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept,
                       void *out) {
    normalise(norm, params, pass, (Hidden){.residual = kept.input}, kept, out);
}

static void differentiate(const Norm *norm, const Params *params, const Pass *pass,
                          NormBuffers kept, const void *d_out, void *d_in, bool adds,
                          RowDropout dropout) {
    if (norm->weight == NO_TENSOR) {
        hidden_add(pass, (Hidden){d_in, .branch = d_out}, d_in);
        return;
    }
    added_rows_gradient(
        norm->bias, params, pass,
        (SumRows){.tokens = pass->own_count, .width = pass->hidden, .period = 1, .x = d_out});
    Gradient d_weight = params_vector_gradient(params, norm->weight);
    pass->device->backend->norm_backward(
        pass->device, &(NormBackward){.dtype = pass->dtype,
                                      .gradient_dtype = d_weight.dtype,
                                      .tokens = pass->own_count,
                                      .width = pass->hidden,
                                      .x = kept.input,
                                      .d_out = d_out,
                                      .weight = params_weight(params, norm->weight),
                                      .inverse_rms = kept.scale,
                                      .mean = means_of(norm, pass, kept),
                                      .d_residual = adds ? d_in : NULL,
                                      .d_in = d_in,
                                      .d_weight = d_weight.data,
                                      .accumulate = d_weight.accumulate,
                                      .plus_one = params_plus_one(params, norm->weight),
                                      .amax = norm->amax,
                                      .dropout = dropout,
                                      .d_branch = dropout.rate > 0 ? pass->output : NULL});
}

void norm_rows_backward(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept,
                        const void *d_out, void *d_in, bool adds) {
    differentiate(norm, params, pass, kept, d_out, d_in, adds, (RowDropout){0});
}

void post_norm_forward(const Norm *norm, const Params *params, const Pass *pass, void *own,
                       NormBuffers kept) {
    pass_copy_own_rows(pass, kept.input, own);
    norm_rows_forward(norm, params, pass, kept, own);
}

/* The gather is one beside compute because those of norm_recompute() may be under way. */
const void *post_norm_backward(const Norm *norm, const Params *params, const Pass *pass,
                               const void *d_own, NormBuffers kept) {
    void *d_in = pass->scratch->exchange;
    norm_rows_backward(norm, params, pass, kept, d_own, pass_own_rows(pass, d_in), false);
    pass_exchange(pass, EXCHANGE_GATHER, d_in, true);
    tensor_parallel_finish(pass->parallel);
    return d_in;
}

/* From this rank's rows of d_normed into its rows of d_hidden. */
static void norm_backward(const NormedLinear *layers, const Pass *pass, const void *d_normed,
                          void *d_hidden) {
    void *d_own = pass_own_rows(pass, d_normed);
    if (layers->d_besides)
        hidden_add(pass, (Hidden){d_own, .branch = layers->d_besides}, d_own);
    differentiate(layers->norm, layers->norm_params, pass, layers->kept, d_own,
                  pass_own_rows(pass, d_hidden), !layers->starts, layers->dropout);
}

/* Nothing waits for the weight's gradient, so with tensor parallelism it is what runs beside the
 * exchanges: half of its rows beside each. */
void normed_linear_backward(const NormedLinear *layers, const Pass *pass, const void *d_y,
                            void *d_hidden) {
    const Linear *linear = layers->linear;
    const Params *params = layers->linear_params;
    const TokenPick *pick = &layers->pick;
    int64_t tokens = token_pick_count(pick, pass) - layers->first;
    void *d_normed = pass->scratch->exchange;
    void *d_x = pass_rows(pass, pick->tokens ? d_hidden : d_normed, layers->first);
    const void *x = pass_rows(pass, layers->kept.normed, layers->first);
    if (pass_mesh(pass)->size[AXIS_TENSOR] == 1) {
        linear_backward(linear, params, pass, tokens, x, d_y, d_x);
        if (pick->tokens)
            token_pick_scatter(pick, pass, d_hidden, d_normed);
        norm_backward(layers, pass, d_normed, d_hidden);
        return;
    }
    int64_t half =
        layers->gathers ? min64(round_up(divide_up(linear->out, 2), 8), linear->out) : linear->out;
    linear_input_gradient(linear, params, pass, tokens, d_y, d_x);
    if (pick->tokens)
        token_pick_scatter(pick, pass, d_hidden, d_normed);
    tensor_parallel_finish(pass->parallel); /* for norm_recompute() */
    pass_exchange(pass, EXCHANGE_SUM, d_normed, true);
    linear_weight_gradient(linear, params, pass, tokens, x, d_y, 0, half);
    tensor_parallel_finish(pass->parallel);
    norm_backward(layers, pass, d_normed, d_hidden);
    if (layers->gathers)
        pass_exchange(pass, EXCHANGE_GATHER, d_hidden, true);
    if (half < linear->out)
        linear_weight_gradient(linear, params, pass, tokens, x, d_y, half, linear->out);
    tensor_parallel_finish(pass->parallel);
}

void own_norm_backward(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept,
                       void *d_hidden) {
    norm_backward(&(NormedLinear){.norm = norm, .norm_params = params, .kept = kept}, pass,
                  pass->scratch->exchange, d_hidden);
    pass_exchange(pass, EXCHANGE_GATHER, d_hidden, true); /* norm_recompute()'s may be under way */
    tensor_parallel_finish(pass->parallel);
}
