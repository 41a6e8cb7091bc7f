#include "models/layers/encoder/encoder_embedding.h"

#include "models/config/family.h"
#include "models/layers/lookup.h"

/* Rows of a multiple of this keep a matmul on its fast path. */
enum { ONE_HOT_GRANULE = 8 };

EncoderEmbedding encoder_embedding_declare(const Declaration *at) {
    const ModelConfig *config = at->config;
    const FamilyNames *names = config->family->names;
    if (!model_is_encoder(config))
        return (EncoderEmbedding){0};
    bool pads = config->encoder.counts_from_padding;
    EncoderEmbedding embedding = {.max_positions = config->max_positions,
                                  .token_types = config->encoder.token_types,
                                  .padding_position = pads ? config->padding_id : NO_PADDING_ID};
    embedding.positions = declare_tensor(at, names->prefix, names->positions,
                                         (Tensor){.rows = config->max_positions,
                                                  .columns = config->hidden,
                                                  .has_zero_row = pads,
                                                  .zero_row = config->padding_id});
    embedding.types =
        declare_tensor(at, names->prefix, names->encoder.types,
                       (Tensor){.rows = embedding.token_types, .columns = config->hidden});
    embedding.norm = norm_declare(at, names->prefix, names->encoder.embedding_norm, HEAD_NONE);
    return embedding;
}

static int64_t one_hot_width(const EncoderEmbedding *embedding) {
    return round_up(embedding->token_types, ONE_HOT_GRANULE);
}

void encoder_embedding_lay_out_pass(const EncoderEmbedding *embedding, int64_t own, Pass *pass,
                                    Arena *arena) {
    pass->embedded = activations_take(arena, own * pass->hidden * dtype_size(pass->dtype));
    pass->embedded_scale = activations_take(arena, norm_scale_bytes(&embedding->norm, own));
}

void encoder_embedding_lay_out_scratch(const EncoderEmbedding *embedding, DType dtype, int64_t own,
                                       Scratch *scratch, Arena *arena) {
    scratch->one_hot = activations_take(arena, own * one_hot_width(embedding) * dtype_size(dtype));
}

/* Into the pass's `embedded`. */
static void look_up(const Pass *pass, const void *table, int64_t rows, const int32_t *ids) {
    pass->device->backend->embedding_forward(pass->device,
                                             &(EmbeddingForward){.dtype = pass->dtype,
                                                                 .tokens = pass->own_count,
                                                                 .width = pass->hidden,
                                                                 .table_rows = rows,
                                                                 .ids = ids,
                                                                 .table = table,
                                                                 .out = pass->embedded});
}

static NormBuffers kept_of(const Pass *pass) {
    return (NormBuffers){pass->embedded, pass->embedded_scale, NULL};
}

Hidden encoder_embedding_forward(const EncoderEmbedding *embedding, const Params *params,
                                 const Pass *pass, void *words, RowDropout dropout) {
    const EncoderInputs *inputs = &pass->batch.encoder;
    look_up(pass, params_weight(params, embedding->types), embedding->token_types, inputs->types);
    hidden_add(pass, (Hidden){words, .branch = pass->embedded}, words);
    look_up(pass, params_weight(params, embedding->positions), embedding->max_positions,
            inputs->positions);
    hidden_add(pass, (Hidden){pass->embedded, .branch = words}, pass->embedded);
    norm_rows_forward(&embedding->norm, params, pass, kept_of(pass), words);
    return (Hidden){.branch = words, .dropout = dropout};
}

static void types_backward(const EncoderEmbedding *embedding, Gradient gradient, const Pass *pass,
                           const void *d_own) {
    OneHot op = {pass->dtype, pass->own_count, one_hot_width(embedding), pass->batch.encoder.types,
                 pass->scratch->one_hot};
    if (gradient.data)
        pass->device->backend->one_hot(pass->device, &op);
    matrix_gradient(pass, gradient,
                    &(Outer){.tokens = pass->own_count,
                             .rows = embedding->token_types,
                             .columns = pass->hidden,
                             .d_y = op.out,
                             .d_y_stride = op.width,
                             .x = d_own,
                             .x_stride = pass->hidden});
}

static void positions_backward(const EncoderEmbedding *embedding, Gradient gradient,
                               const Pass *pass, const void *d_own) {
    const EncoderInputs *inputs = &pass->batch.encoder;
    lookup_zero_rows(pass, gradient, pass->hidden, 0, embedding->max_positions);
    lookups_backward(
        (Lookups){pass->own_count, inputs->positions, inputs->position_order},
        (LookupRows){pass->hidden, 0, embedding->max_positions, embedding->padding_position}, pass,
        d_own, gradient);
}

const void *encoder_embedding_backward(const EncoderEmbedding *embedding, const Params *params,
                                       const Pass *pass, const void *d_own, RowDropout dropout) {
    if (dropout.rate > 0)
        d_own =
            hidden_add(pass, (Hidden){.branch = d_own, .dropout = dropout}, pass->output).residual;
    const void *d_sum = post_norm_backward(&embedding->norm, params, pass, d_own, kept_of(pass));
    types_backward(embedding, params_gradient(params, embedding->types), pass,
                   pass_own_rows(pass, d_sum));
    positions_backward(embedding, params_gradient(params, embedding->positions), pass,
                       pass_own_rows(pass, d_sum));
    return d_sum;
}
