#include "models/units/embedding.h"

#include "models/config/family.h"
#include "models/layers/lookup.h"

/* Logits in rows of a multiple of this keep matmuls and 16-byte accesses on their fast paths. */
enum { VOCABULARY_GRANULE = 64 };

Tensor vocabulary_matrix(const ModelConfig *config) {
    return (Tensor){.rows = config->vocabulary,
                    .columns = config->hidden,
                    .split = SPLIT_ROWS,
                    .granule = VOCABULARY_GRANULE};
}

Embedding embedding_declare(const Declaration *at) {
    const ModelConfig *config = at->config;
    const FamilyNames *names = config->family->names;
    Tensor matrix = vocabulary_matrix(config);
    matrix.has_zero_row = model_is_encoder(config) && config->padding_id != NO_PADDING_ID;
    matrix.zero_row = config->padding_id;
    int words = declare_tensor(at, names->prefix, names->embedding, matrix);
    Tensor positions = {.rows = config->max_positions, .columns = config->hidden};
    Embedding embedding = {.words = words,
                           .part = declared_part(at, words),
                           .padding_id = config->padding_id,
                           .positions =
                               config->learned_positions && !model_is_encoder(config)
                                   ? declare_tensor(at, names->prefix, names->positions, positions)
                                   : NO_TENSOR,
                           .max_positions = config->max_positions,
                           .factor = config->embedding_by_root ? sqrt((double)config->hidden)
                                                               : config->embedding_factor,
                           .rounds_factor = config->embedding_by_root,
                           .dropout = config->embedding_dropout,
                           .tied = config->tied};
    embedding.encoder = encoder_embedding_declare(at);
    embedding.layer_inputs = layer_inputs_declare(at);
    embedding.token_rows = token_rows_declare(at, words, config->lora.embedding_rows);
    return embedding;
}

static Branch branch_of(const Embedding *embedding, const Pass *pass) {
    return (Branch){.addend = embedding->positions,
                    .first_row = pass->batch.first_position,
                    .period = pass->batch.seq_len,
                    .documents = pass->batch.documents,
                    .factor = embedding->rounds_factor ? pass_rounded(pass, embedding->factor)
                                                       : (float)embedding->factor,
                    .dropout = pass_dropout(pass, embedding->dropout),
                    .place = pass_mask_place(pass, 0, MASK_EMBEDDING)};
}

Hidden embedding_forward(const Embedding *embedding, const Params *params, const Pass *pass) {
    void *partial = pass->scratch->exchange;
    token_rows_apply(&embedding->token_rows, embedding->words, params, pass);
    pass->device->backend->embedding_forward(
        pass->device, &(EmbeddingForward){.dtype = pass->dtype,
                                          .tokens = pass->tokens,
                                          .width = pass->hidden,
                                          .first_id = embedding->part.box.row,
                                          .table_rows = embedding->part.box.rows,
                                          .ids = pass_inputs(pass),
                                          .table = params_weight(params, embedding->words),
                                          .out = partial});
    Branch branch = branch_of(embedding, pass);
    RowDropout dropout =
        embedding->layer_inputs.size ? (RowDropout){0} : branch_defer_dropout(&branch, pass);
    void *embedded = branch_forward(&branch, params, pass, partial);
    if (embedding->encoder.token_types)
        return encoder_embedding_forward(&embedding->encoder, params, pass, embedded, dropout);
    if (embedding->layer_inputs.size)
        layer_inputs_forward(&embedding->layer_inputs, params, pass, embedded);
    return (Hidden){.branch = embedded, .dropout = dropout};
}

static LookupRows rows_of(const Embedding *embedding, const Pass *pass, int64_t first_id,
                          int64_t count) {
    return (LookupRows){pass->hidden, first_id, count, embedding->padding_id};
}

static void token_rows_backward(const Embedding *embedding, Params params, const Pass *pass,
                                const void *d_out) {
    const TokenRows *rows = &embedding->token_rows;
    if (embedding->tied)
        params_accumulate(&params);
    Gradient all = token_rows_open_gradient(rows, &params, pass);
    for (int i = 0; all.data && i < token_run_count(rows); i++) {
        TokenRun run = token_run(rows, i);
        Gradient own = {dtype_at(all.dtype, all.data, run.own_first * pass->hidden), all.dtype,
                        true};
        if (run.count > 0)
            lookup_backward(rows_of(embedding, pass, rows->words.row + run.first, run.count), pass,
                            d_out, own);
    }
}

void embedding_backward(const Embedding *embedding, const Params *params, const Pass *pass,
                        void *d_hidden) {
    const LayerInputs *inputs = &embedding->layer_inputs;
    if (inputs->size) {
        lookup_zero_rows(pass, params_gradient(params, inputs->table), inputs->projection.out, 0,
                         inputs->part.share);
        layer_inputs_backward(inputs, params, pass, d_hidden);
    }
    Gradient d_words = params_gradient(params, embedding->words);
    if (!embedding->tied)
        lookup_zero_rows(pass, d_words, pass->hidden, 0, embedding->part.share);
    lookup_zero_rows(pass, params_gradient(params, embedding->positions), pass->hidden,
                     min64(pass->batch.seq_len, pass->scratch->positions),
                     embedding->max_positions);
    Branch branch = branch_of(embedding, pass);
    const void *d_out = embedding->encoder.token_types
                            ? encoder_embedding_backward(&embedding->encoder, params, pass,
                                                         pass_own_rows(pass, d_hidden),
                                                         branch_dropout(&branch, pass))
                            : branch_backward(&branch, params, pass, d_hidden);
    const Box *words = &embedding->part.box;
    lookup_backward(rows_of(embedding, pass, words->row, words->rows), pass, d_out, d_words);
    token_rows_backward(embedding, *params, pass, d_out);
}
