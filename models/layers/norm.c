#include "models/layers/norm.h"

int64_t norm_scale_bytes(const Norm *norm, int64_t own_tokens) {
    return (norm->bias == NO_TENSOR ? 1 : 2) * own_tokens * (int64_t)sizeof(float);
}

static float *means_of(const Norm *norm, const Pass *pass, NormBuffers kept) {
    return norm->bias == NO_TENSOR ? NULL : kept.scale + pass->share;
}

static void normalise(const Norm *norm, const Params *params, const Pass *pass, Hidden hidden,
                      NormBuffers kept) {
    pass->device->backend->norm_forward(
        pass->device, &(NormForward){.dtype = pass->dtype,
                                     .tokens = pass->own_count,
                                     .width = pass->hidden,
                                     .epsilon = norm->epsilon,
                                     .in = hidden.residual,
                                     .branch = hidden.branch,
                                     .weight = params_weight(params, norm->weight),
                                     .sum = kept.input,
                                     .out = pass_own_rows(pass, kept.normed),
                                     .inverse_rms = kept.scale,
                                     .mean = means_of(norm, pass, kept),
                                     .bias = params_weight(params, norm->bias)});
}

void norm_forward(const Norm *norm, const Params *params, const Pass *pass, Hidden hidden,
                  NormBuffers kept) {
    if (!hidden.residual || !hidden.branch) {
        const void *term = hidden.residual ? hidden.residual : hidden.branch;
        int64_t bytes = pass->own_count * pass->hidden * dtype_size(pass->dtype);
        if (term != kept.input)
            pass->device->backend->copy(pass->device, STREAM_COMPUTE,
                                        &(Copy){COPY_ON_DEVICE, kept.input, term, bytes});
        hidden = (Hidden){.residual = kept.input};
    }
    normalise(norm, params, pass, hidden, kept);
    if (!norm->own_only)
        pass_exchange(pass, EXCHANGE_GATHER, kept.normed, false);
}

void norm_recompute(const Norm *norm, const Params *params, const Pass *pass, NormBuffers kept) {
    normalise(norm, params, pass, (Hidden){.residual = kept.input}, kept);
    if (!norm->own_only)
        pass_exchange(pass, EXCHANGE_GATHER, kept.normed, true);
}

/* From this rank's rows of d_normed into its rows of d_hidden. */
static void norm_backward(const NormedLinear *layers, const Pass *pass, const void *d_normed,
                          void *d_hidden) {
    const Norm *norm = layers->norm;
    const Params *params = layers->norm_params;
    const void *d_out = pass_own_rows(pass, d_normed);
    void *d_own = pass_own_rows(pass, d_hidden);
    added_rows_gradient(
        norm->bias, params, pass,
        (SumRows){.tokens = pass->own_count, .width = pass->hidden, .period = 1, .x = d_out});
    Gradient d_weight = params_vector_gradient(params, norm->weight);
    pass->device->backend->norm_backward(
        pass->device, &(NormBackward){.dtype = pass->dtype,
                                      .gradient_dtype = d_weight.dtype,
                                      .tokens = pass->own_count,
                                      .width = pass->hidden,
                                      .x = layers->kept.input,
                                      .d_out = d_out,
                                      .weight = params_weight(params, norm->weight),
                                      .inverse_rms = layers->kept.scale,
                                      .mean = means_of(norm, pass, layers->kept),
                                      .d_residual = layers->starts ? NULL : d_own,
                                      .d_in = d_own,
                                      .d_weight = d_weight.data,
                                      .accumulate = d_weight.accumulate});
}

/* Nothing waits for the weight's gradient, so with tensor parallelism it is what runs beside the
 * exchanges: half of its rows beside each. */
void normed_linear_backward(const NormedLinear *layers, const Pass *pass, const void *d_y,
                            void *d_hidden) {
    const Linear *linear = layers->linear;
    const Params *params = layers->linear_params;
    int64_t tokens = pass->tokens - layers->first;
    void *d_normed = pass->scratch->exchange, *d_x = pass_rows(pass, d_normed, layers->first);
    const void *x = pass_rows(pass, layers->kept.normed, layers->first);
    if (pass_mesh(pass)->size[AXIS_TENSOR] == 1) {
        linear_backward(linear, params, pass, tokens, x, d_y, d_x);
        norm_backward(layers, pass, d_normed, d_hidden);
        return;
    }
    int64_t half =
        layers->gathers ? min64(round_up(divide_up(linear->out, 2), 8), linear->out) : linear->out;
    linear_input_gradient(linear, params, pass, tokens, d_y, d_x);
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
