#include "models/units/block_dropping.h"

#include "models/layers/kept_tokens.h"

static bool ends_layer_below(const Block *block) {
    return block->normed_residual && block->layer > 0;
}

void dropping_block_need_bytes(const Block *block, int64_t bytes[SAVED_COUNT]) {
    if (!ends_layer_below(block))
        return;
    saved_need(bytes, SAVED_BELOW, bytes[SAVED_INPUT]);
    saved_need(bytes, SAVED_BELOW_SCALE, bytes[SAVED_INPUT_SCALE]);
}

/* The block by itself: neighbours have other tokens, so it does nothing for them. */
static Block alone(const Block *block) {
    Block own = *block;
    own.below = NULL;
    own.is_dropped_above = false;
    own.after_cut = true;
    if (ends_layer_below(block))
        own.attention_norm.weight = own.attention_norm.bias = NO_TENSOR;
    return own;
}

static NormBuffers below_norm(const BlockBuffers *saved) {
    return (NormBuffers){saved->buffers[SAVED_BELOW], saved->buffers[SAVED_BELOW_SCALE], NULL};
}

static void end_layer_below(const Block *block, const Params *params, const Pass *pass,
                            void *stream) {
    NormBuffers norm = below_norm(activations_begin_forward(&pass->saved, block->layer, true));
    pass_copy_own_rows(pass, norm.input, stream);
    norm_rows_forward(&block->attention_norm, params, pass, norm, pass->output);
    own_rows_select(pass, pass->batch.kept[block->layer].from_below, true, pass->output, stream);
}

static void end_layer_below_backward(const Block *block, const Params *params, const Pass *pass,
                                     const BlockBuffers *saved, void *d_own) {
    const int32_t *rows = pass->batch.kept[block->layer].from_below;
    void *d_normed = pass->output, *d_input = pass->scratch->dropping.stream;
    own_rows_select(pass, rows, false, d_own, d_normed);
    norm_rows_backward(&block->attention_norm, params, pass, below_norm(saved), d_normed, d_input,
                       false);
    own_rows_select(pass, rows, true, d_input, d_own);
}

Hidden dropping_block_forward(const Block *block, const Params *params, const Pass *pass,
                              Hidden hidden) {
    const KeptTokens *kept = &pass->batch.kept[block->layer];
    void *stream = pass->scratch->dropping.stream;
    Block own = alone(block);
    if (block->layer > 0)
        hidden = hidden_add(pass, hidden, stream);
    if (ends_layer_below(block))
        end_layer_below(block, params, pass, stream);
    if (!kept->seq_len)
        return block_forward(&own, params, pass, hidden);

    Pass shorter = kept_pass(pass, kept);
    kept_tokens_take(kept, pass, stream, pass->output);
    Hidden result = block_forward(&own, params, &shorter, (Hidden){.residual = pass->output});
    hidden_add(&shorter, result, pass->output);
    kept_tokens_put_back(kept, pass, pass->output, stream);
    return hidden;
}

static void kept_backward(const Block *own, const Params *params, const Pass *pass,
                          Recompute recompute, const BlockBuffers *saved, void *d_own) {
    const KeptTokens *kept = &pass->batch.kept[own->layer];
    Pass shorter = kept_pass(pass, kept);
    void *d_kept = pass->scratch->dropping.d_kept;
    kept_tokens_take(kept, pass, d_own, pass_own_rows(&shorter, d_kept));
    if (block_reads_all_rows(own))
        pass_exchange(&shorter, EXCHANGE_GATHER, d_kept, false);
    block_backward_with(own, params, &shorter, recompute, saved, d_kept);
    kept_tokens_put_back(kept, pass, pass_own_rows(&shorter, d_kept), d_own);
}

/* An inner block takes only a rank's own rows of d_hidden, so none is gathered for it. */
void *dropping_block_backward(const Block *block, const Params *params, const Pass *pass,
                              Recompute recompute, void *d_hidden) {
    const BlockBuffers *saved = activations_begin_backward(&pass->saved, block->layer);
    void *d_own = pass_own_rows(pass, d_hidden);
    Block own = alone(block);
    if (pass->batch.kept[block->layer].seq_len)
        kept_backward(&own, params, pass, recompute, saved, d_own);
    else
        block_backward_with(&own, params, pass, recompute, saved, d_hidden);
    if (ends_layer_below(block))
        end_layer_below_backward(block, params, pass, saved, d_own);
    activations_end_backward(&pass->saved, block->layer);
    if (block->layer <= 1 && block_gathers(block))
        pass_exchange(pass, EXCHANGE_GATHER, d_hidden, false);
    return d_hidden;
}
