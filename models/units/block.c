#include "models/units/block.h"

void block_need_bytes(const Block *block, const PassSize *size, int tensor_ranks,
                      int64_t bytes[SAVED_COUNT]) {
    int64_t tokens = size->rows * size->seq_len, own = divide_up(tokens, tensor_ranks);
    int64_t own_bytes = own * mixer_input(&block->mixer)->in * dtype_size(size->dtype);
    saved_need(bytes, SAVED_INPUT, own_bytes);
    saved_need(bytes, SAVED_INPUT_SCALE, norm_scale_bytes(&block->attention_norm, own));
    saved_need(bytes, SAVED_INPUT_NORMED, tensor_ranks * own_bytes);
    mixer_need_bytes(&block->mixer, size, bytes);
    saved_need(bytes, SAVED_MIDDLE, block->parallel_residual ? 0 : own_bytes);
    saved_need(bytes, SAVED_MIDDLE_SCALE, norm_scale_bytes(&block->feed_forward_norm, own));
    saved_need(bytes, SAVED_MIDDLE_NORMED, tensor_ranks * own_bytes);
    if (block_has_experts(block))
        experts_need_bytes(&block->experts, size, own, bytes);
    else
        feed_forward_need_bytes(&block->feed_forward, size->dtype, tokens, bytes);
}

void block_need_scratch(const Block *block, const Params *params, LinearNeeds *needs) {
    mixer_need_scratch(&block->mixer, params, needs);
    if (block_has_experts(block)) {
        experts_need_scratch(&block->experts, params, needs);
        return;
    }
    linear_need(&block->feed_forward.gate_up, params, needs);
    linear_need(&block->feed_forward.down, params, needs);
}

int block_forward_exchanges(const Block *block) {
    return block_has_experts(block) ? 2 : 4;
}

/* Four each way. Recomputing gathers twice more and, in full, scatters once. A parallel residual
 * saves that scatter, and one gather of the backward pass. Experts take only their rank's tokens,
 * so of their branch's exchanges only the gather of the stream's gradient is left. */
int block_exchanges(const Block *block, Recompute recompute) {
    int serial = !block->parallel_residual;
    int again = recompute == RECOMPUTE_FULL ? 2 + serial : recompute == RECOMPUTE_SELECTIVE ? 2 : 0;
    return block_has_experts(block) ? 5 + again - (again > 0) : 7 + serial + again;
}

static NormBuffers first_norm(const BlockBuffers *saved) {
    void *const *buffers = saved->buffers;
    return (NormBuffers){buffers[SAVED_INPUT], buffers[SAVED_INPUT_SCALE],
                         buffers[SAVED_INPUT_NORMED]};
}

static NormBuffers second_norm(const Block *block, const BlockBuffers *saved) {
    void *const *buffers = saved->buffers;
    return (NormBuffers){buffers[block->parallel_residual ? SAVED_INPUT : SAVED_MIDDLE],
                         buffers[SAVED_MIDDLE_SCALE], buffers[SAVED_MIDDLE_NORMED]};
}

static Branch branch_at(const Block *block, const Pass *pass, MaskSite site) {
    return (Branch){.addend = site == MASK_ATTENTION ? block->output_bias : block->down_bias,
                    .period = 1,
                    .dropout = pass_dropout(pass, block->residual_dropout),
                    .place = pass_mask_place(pass, block->layer, site)};
}

static const void *attention_branch(const Block *block, const Params *params, const Pass *pass,
                                    const void *attended) {
    return linear_branch_forward(*mixer_output(&block->mixer),
                                 branch_at(block, pass, MASK_ATTENTION), params, pass, attended);
}

/* All that the backward pass needs, for the first time or `again`. */
static void fill_saved(const Block *block, const Params *params, const Pass *pass, Hidden hidden,
                       const BlockBuffers *saved, bool again) {
    NormBuffers first = first_norm(saved), second = second_norm(block, saved);
    norm_forward(&block->attention_norm, params, pass, hidden, first);
    const void *attended = mixer_forward(&block->mixer, params, pass, first.normed, saved);
    hidden = (Hidden){.residual = first.input};
    if (!block->parallel_residual)
        hidden.branch = attention_branch(block, params, pass, attended);
    norm_forward(&block->feed_forward_norm, params, pass, hidden, second);
    if (block_has_experts(block))
        experts_forward(&block->experts, params, pass, pass_own_rows(pass, second.normed), saved,
                        again);
    else
        feed_forward_forward(&block->feed_forward, params, pass, second.normed, saved);
}

Hidden block_forward(const Block *block, const Params *params, const Pass *pass, Hidden hidden) {
    bool keeps = !pass->batch.forward_only;
    const BlockBuffers *saved = activations_begin_forward(&pass->saved, block->layer, keeps);
    fill_saved(block, params, pass, hidden, saved, false);
    activations_end_forward(&pass->saved, block->layer, keeps);

    hidden = (Hidden){.residual = second_norm(block, saved).input};
    if (block->parallel_residual) {
        hidden.branch = attention_branch(block, params, pass, saved->buffers[SAVED_ATTENDED]);
        hidden = hidden_add(pass, hidden);
    }
    if (block_has_experts(block))
        return (Hidden){hidden.residual, experts_combine(&block->experts, pass, saved)};
    hidden.branch =
        linear_branch_forward(block->feed_forward.down, branch_at(block, pass, MASK_FEED_FORWARD),
                              params, pass, saved->buffers[SAVED_GATED]);
    return hidden;
}

static void recompute_saved(const Block *block, const Params *params, const Pass *pass,
                            Recompute recompute, const BlockBuffers *saved) {
    if (recompute == RECOMPUTE_FULL) {
        fill_saved(block, params, pass, (Hidden){.residual = first_norm(saved).input}, saved, true);
    } else if (recompute == RECOMPUTE_SELECTIVE) {
        norm_recompute(&block->attention_norm, params, pass, first_norm(saved));
        norm_recompute(&block->feed_forward_norm, params, pass, second_norm(block, saved));
        if (block_has_experts(block))
            experts_recompute(&block->experts, pass, saved);
        else
            feed_forward_recompute(&block->feed_forward, pass, saved);
    }
}

/* Gives the gradient of attention's result. */
static const void *attention_branch_backward(const Block *block, const Params *params,
                                             const Pass *pass, const void *d_hidden,
                                             const BlockBuffers *saved) {
    Branch branch = branch_at(block, pass, MASK_ATTENTION);
    const void *d_output = branch_backward(&branch, params, pass, d_hidden);
    linear_backward(mixer_output(&block->mixer), params, pass, pass->tokens,
                    saved->buffers[SAVED_ATTENDED], d_output, pass->scratch->d_attended);
    return pass->scratch->d_attended;
}

static void experts_branch_backward(const Block *block, const Params *params, const Pass *pass,
                                    void *d_hidden, const BlockBuffers *saved) {
    NormBuffers kept = second_norm(block, saved);
    experts_backward(&block->experts, params, pass, pass_own_rows(pass, kept.normed),
                     pass_own_rows(pass, d_hidden), saved,
                     pass_own_rows(pass, pass->scratch->exchange));
    own_norm_backward(&block->feed_forward_norm, params, pass, kept, d_hidden);
}

/* Adds the whole branch's part to d_hidden. */
static void feed_forward_branch_backward(const Block *block, const Params *params, const Pass *pass,
                                         void *d_hidden, const BlockBuffers *saved) {
    Branch branch = branch_at(block, pass, MASK_FEED_FORWARD);
    const void *d_down = branch_backward(&branch, params, pass, d_hidden);
    const void *d_gate_up =
        feed_forward_backward(&block->feed_forward, params, pass, d_down, saved);
    normed_linear_backward(&(NormedLinear){.norm = &block->feed_forward_norm,
                                           .linear = &block->feed_forward.gate_up,
                                           .norm_params = params,
                                           .linear_params = params,
                                           .kept = second_norm(block, saved),
                                           .gathers = !block->parallel_residual},
                           pass, d_gate_up, d_hidden);
}

void *block_backward(const Block *block, const Params *params, const Pass *pass,
                     Recompute recompute, void *d_hidden) {
    const BlockBuffers *saved = activations_begin_backward(&pass->saved, block->layer);
    recompute_saved(block, params, pass, recompute, saved);

    const void *d_attended;
    if (block->parallel_residual) { /* both branches take the output's gradient as it came */
        d_attended = attention_branch_backward(block, params, pass, d_hidden, saved);
        feed_forward_branch_backward(block, params, pass, d_hidden, saved);
    } else {
        (block_has_experts(block) ? experts_branch_backward : feed_forward_branch_backward)(
            block, params, pass, d_hidden, saved);
        d_attended = attention_branch_backward(block, params, pass, d_hidden, saved);
    }
    const void *d_qkv = mixer_backward(&block->mixer, params, pass, d_attended, saved);
    normed_linear_backward(&(NormedLinear){.norm = &block->attention_norm,
                                           .linear = mixer_input(&block->mixer),
                                           .norm_params = params,
                                           .linear_params = params,
                                           .kept = first_norm(saved),
                                           .gathers = true},
                           pass, d_qkv, d_hidden);
    activations_end_backward(&pass->saved, block->layer);
    return d_hidden;
}
