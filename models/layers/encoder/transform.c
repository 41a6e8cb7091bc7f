#include "models/layers/encoder/transform.h"

#include "models/config/family.h"

Transform transform_declare(const Declaration *at) {
    const ModelConfig *config = at->config;
    const EncoderNames *names = &config->family->names->encoder;
    Transform transform = {.kind = config->encoder.erf_head ? FEED_FORWARD_GELU_ERF
                                                            : config->feed_forward_kind};
    if (!model_is_encoder(config))
        return transform;
    transform.dense =
        linear_declare_whole(at, "", names->transform, HEAD_MASKED_LM, config->hidden);
    transform.norm = norm_declare(at, "", names->transform_norm, HEAD_MASKED_LM);
    return transform;
}

void transform_lay_out(Transform *transform, DType dtype, int64_t chunk, Arena *arena) {
    if (!transform_exists(transform))
        return;
    void **buffers[] = {&transform->raw, &transform->activated, &transform->out,
                        &transform->d_activated};
    for (int i = 0; i < COUNT_OF(buffers); i++)
        *buffers[i] = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS,
                                 chunk * transform->dense.out * dtype_size(dtype));
    transform->scale =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, norm_scale_bytes(&transform->norm, chunk));
}

/* A norm takes a pass's own rows, which here are all of the chunk's. */
static Pass pass_of_chunk(const Pass *pass, int64_t rows) {
    Pass chunk = *pass;
    chunk.share = chunk.own_count = rows;
    return chunk;
}

static NormBuffers kept_of(const Transform *transform) {
    return (NormBuffers){transform->activated, transform->scale, NULL};
}

void transform_forward(const Transform *transform, const Params *params, const Pass *pass,
                       int64_t rows, const void *x) {
    Pass chunk = pass_of_chunk(pass, rows);
    linear_forward(&transform->dense, params, pass, rows, x, transform->raw);
    activation_run(transform->kind, pass, rows, pass->hidden, transform->raw, transform->activated,
                   ACTIVATION_FORWARD, NULL);
    norm_rows_forward(&transform->norm, params, &chunk, kept_of(transform), transform->out);
}

const void *transform_backward(const Transform *transform, const Params *params, const Pass *pass,
                               int64_t rows) {
    Pass chunk = pass_of_chunk(pass, rows);
    norm_rows_backward(&transform->norm, params, &chunk, kept_of(transform), transform->out,
                       transform->d_activated, false);
    activation_run(transform->kind, pass, rows, pass->hidden, transform->raw,
                   transform->d_activated, ACTIVATION_BACKWARD, NULL);
    return transform->raw;
}
