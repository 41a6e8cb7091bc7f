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
    if (block->post_norms) {
        saved_need(bytes, SAVED_MIXER_BRANCH, own_bytes);
        saved_need(bytes, SAVED_MIXER_BRANCH_SCALE, norm_scale_bytes(&block->mixer_post_norm, own));
        saved_need(bytes, SAVED_FEED_FORWARD_BRANCH, own_bytes);
        saved_need(bytes, SAVED_FEED_FORWARD_BRANCH_SCALE,
                   norm_scale_bytes(&block->feed_forward_post_norm, own));
    }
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
 * saves that scatter, and one gather of the backward pass. Norms that end the branches add the
 * first block's gather and, in full, another scatter. Experts take only their rank's tokens, so of
 * their branch's exchanges only the gather of the stream's gradient is left. */
int block_exchanges(const Block *block, Recompute recompute) {
    int serial = !block->parallel_residual;
    int again = recompute == RECOMPUTE_FULL ? 2 + serial : recompute == RECOMPUTE_SELECTIVE ? 2 : 0;
    int post = block->post_norms ? (block->layer == 0) + (recompute == RECOMPUTE_FULL) : 0;
    return block_has_experts(block) ? 5 + again - (again > 0) : 7 + serial + again + post;
}

int64_t block_sum_bytes(const Block *block, int64_t tokens, int tensor_ranks) {
    const Mixer *mixer = &block->mixer;
    return mixer->kind == MIXER_ATTENTION
               ? qk_norms_bytes_sent(&mixer->attention.spec, tokens, tensor_ranks)
               : 0;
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
                    .factor = block->branch_factor,
                    .dropout = pass_dropout(pass, block->residual_dropout),
                    .place = pass_mask_place(pass, block->layer, site)};
}

static const Norm *post_norm_at(const Block *block, MaskSite site) {
    return site == MASK_ATTENTION ? &block->mixer_post_norm : &block->feed_forward_post_norm;
}

static NormBuffers post_norm_buffers(const BlockBuffers *saved, MaskSite site) {
    void *const *buffers = saved->buffers;
    return site == MASK_ATTENTION
               ? (NormBuffers){buffers[SAVED_MIXER_BRANCH], buffers[SAVED_MIXER_BRANCH_SCALE], NULL}
               : (NormBuffers){buffers[SAVED_FEED_FORWARD_BRANCH],
                               buffers[SAVED_FEED_FORWARD_BRANCH_SCALE], NULL};
}

/* From the input of a branch's last matmul to this rank's rows of what it adds to the stream. */
static const void *end_branch(const Block *block, const Params *params, const Pass *pass,
                              const BlockBuffers *saved, MaskSite site) {
    bool mixes = site == MASK_ATTENTION;
    void *own =
        linear_branch_forward(mixes ? *mixer_output(&block->mixer) : block->feed_forward.down,
                              branch_at(block, pass, site), params, pass,
                              saved->buffers[mixes ? SAVED_ATTENDED : SAVED_GATED]);
    if (block->post_norms)
        post_norm_forward(post_norm_at(block, site), params, pass, own,
                          post_norm_buffers(saved, site));
    return own;
}

/* Gives the gradient of that matmul's result. */
static const void *end_branch_backward(const Block *block, const Params *params, const Pass *pass,
                                       const void *d_hidden, const BlockBuffers *saved,
                                       MaskSite site) {
    Branch branch = branch_at(block, pass, site);
    if (block->post_norms)
        d_hidden = post_norm_backward(post_norm_at(block, site), params, pass, d_hidden,
                                      post_norm_buffers(saved, site));
    return branch_backward(&branch, params, pass, d_hidden);
}

/* All that the backward pass needs, for the first time or `again`. Gives the second branch if that
 * takes all of it, or NULL. */
static const void *fill_saved(const Block *block, const Params *params, const Pass *pass,
                              Hidden hidden, const BlockBuffers *saved, bool again) {
    NormBuffers first = first_norm(saved), second = second_norm(block, saved);
    norm_forward(&block->attention_norm, params, pass, hidden, first);
    mixer_forward(&block->mixer, params, pass, first.normed, saved);
    hidden = (Hidden){.residual = first.input};
    if (!block->parallel_residual)
        hidden.branch = end_branch(block, params, pass, saved, MASK_ATTENTION);
    norm_forward(&block->feed_forward_norm, params, pass, hidden, second);
    if (block_has_experts(block))
        experts_forward(&block->experts, params, pass, pass_own_rows(pass, second.normed), saved,
                        again);
    else
        feed_forward_forward(&block->feed_forward, params, pass, second.normed, saved);
    return block->post_norms ? end_branch(block, params, pass, saved, MASK_FEED_FORWARD) : NULL;
}

Hidden block_forward(const Block *block, const Params *params, const Pass *pass, Hidden hidden) {
    bool keeps = !pass->batch.forward_only;
    const BlockBuffers *saved = activations_begin_forward(&pass->saved, block->layer, keeps);
    const void *branch = fill_saved(block, params, pass, hidden, saved, false);
    activations_end_forward(&pass->saved, block->layer, keeps);

    hidden = (Hidden){.residual = second_norm(block, saved).input};
    if (block->parallel_residual) {
        hidden.branch = end_branch(block, params, pass, saved, MASK_ATTENTION);
        hidden = hidden_add(pass, hidden, pass->output);
    }
    if (block_has_experts(block))
        return (Hidden){hidden.residual, experts_combine(&block->experts, pass, saved)};
    hidden.branch = branch ? branch : end_branch(block, params, pass, saved, MASK_FEED_FORWARD);
    return hidden;
}

static void recompute_saved(const Block *block, const Params *params, const Pass *pass,
                            Recompute recompute, const BlockBuffers *saved) {
    if (recompute == RECOMPUTE_FULL) {
        fill_saved(block, params, pass, (Hidden){.residual = first_norm(saved).input}, saved, true);
    } else if (recompute == RECOMPUTE_SELECTIVE) {
        norm_recompute(&block->attention_norm, params, pass, first_norm(saved));
        norm_recompute(&block->feed_forward_norm, params, pass, second_norm(block, saved));
        mixer_recompute(&block->mixer, params, pass, saved);
        if (block_has_experts(block))
            experts_recompute(&block->experts, pass, saved);
        else
            feed_forward_recompute(&block->feed_forward, pass, saved);
    }
}

/* Gives the gradient of attention's result. */
static void *attention_branch_backward(const Block *block, const Params *params, const Pass *pass,
                                       const void *d_hidden, const BlockBuffers *saved) {
    const void *d_output =
        end_branch_backward(block, params, pass, d_hidden, saved, MASK_ATTENTION);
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
    const void *d_down =
        end_branch_backward(block, params, pass, d_hidden, saved, MASK_FEED_FORWARD);
    const void *d_gate_up =
        feed_forward_backward(&block->feed_forward, params, pass, d_down, saved);
    normed_linear_backward(
        &(NormedLinear){.norm = &block->feed_forward_norm,
                        .linear = &block->feed_forward.gate_up,
                        .norm_params = params,
                        .linear_params = params,
                        .kept = second_norm(block, saved),
                        .gathers = !block->parallel_residual && !block->post_norms},
        pass, d_gate_up, d_hidden);
}

void *block_backward(const Block *block, const Params *params, const Pass *pass,
                     Recompute recompute, void *d_hidden) {
    const BlockBuffers *saved = activations_begin_backward(&pass->saved, block->layer);
    recompute_saved(block, params, pass, recompute, saved);

    void *d_attended;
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
                                           .gathers = !block->post_norms || block->layer == 0},
                           pass, d_qkv, d_hidden);
    activations_end_backward(&pass->saved, block->layer);
    return d_hidden;
}
