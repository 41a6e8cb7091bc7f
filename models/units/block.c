#include "models/units/block.h"

#include "models/layers/linear_fp8.h"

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

/* What the branch after a norm is added to. */
static const void *residual_at(const Block *block, const Pass *pass, NormBuffers norm) {
    return block->normed_residual ? pass_own_rows(pass, norm.normed) : norm.input;
}

/* The backward passes of a branch's norm and first layer. */
static void branch_start_backward(const Block *block, NormedLinear layers, const Pass *pass,
                                  const void *d_y, void *d_hidden) {
    layers.starts = block->normed_residual && layers.norm->weight != NO_TENSOR;
    layers.d_besides = layers.starts ? pass_own_rows(pass, d_hidden) : NULL;
    normed_linear_backward(&layers, pass, d_y, d_hidden);
}

static Branch branch_at(const Block *block, const Pass *pass, MaskSite site) {
    return (Branch){.addend = site == MASK_ATTENTION ? block->output_bias : block->down_bias,
                    .period = 1,
                    .factor = block->branch_factor,
                    .dropout = pass_dropout(pass, block->residual_dropout),
                    .place = pass_mask_place(pass, block->layer, site)};
}

static NormBuffers first_post_norm(const BlockBuffers *saved) {
    return (NormBuffers){saved->buffers[SAVED_MIXER_BRANCH],
                         saved->buffers[SAVED_MIXER_BRANCH_SCALE], NULL};
}

static NormBuffers second_post_norm(const BlockBuffers *saved) {
    return (NormBuffers){saved->buffers[SAVED_FEED_FORWARD_BRANCH],
                         saved->buffers[SAVED_FEED_FORWARD_BRANCH_SCALE], NULL};
}

/* The norm that adds a branch to the stream applies its dropout, unless another comes first. */
static RowDropout defer_dropout(const Block *block, const Pass *pass, Branch *branch) {
    return block->post_norms ? (RowDropout){0} : branch_defer_dropout(branch, pass);
}

static Hidden attention_branch(const Block *block, const Params *params, const Pass *pass,
                               const void *residual, const BlockBuffers *saved) {
    Branch branch = branch_at(block, pass, MASK_ATTENTION);
    RowDropout dropout = defer_dropout(block, pass, &branch);
    void *own = linear_branch_forward(*mixer_output(&block->mixer), branch, params, pass,
                                      saved->buffers[SAVED_ATTENDED]);
    if (block->post_norms)
        post_norm_forward(&block->mixer_post_norm, params, pass, own, first_post_norm(saved));
    return (Hidden){residual, own, dropout};
}

/* The block up to its last matmul, for the first time or `again`. Without post_norms, that is all
 * that the backward pass needs. */
static void begin(const Block *block, const Params *params, const Pass *pass, Hidden hidden,
                  const BlockBuffers *saved, bool again) {
    NormBuffers first = first_norm(saved), second = second_norm(block, saved);
    Norm norm = norm_feeding(&block->attention_norm, pass, mixer_input(&block->mixer), FP8_INPUT);
    own_norm_forward(&norm, params, pass, hidden, first);
    mixer_forward(&block->mixer, params, pass, first.normed, saved);
    hidden = (Hidden){.residual = residual_at(block, pass, first)};
    if (!block->parallel_residual)
        hidden = attention_branch(block, params, pass, hidden.residual, saved);
    norm = norm_feeding(&block->feed_forward_norm, pass, &block->feed_forward.gate_up, FP8_INPUT);
    own_norm_forward(&norm, params, pass, hidden, second);
    if (block_has_mlp(block))
        (saved->lacks_gated ? feed_forward_expand : feed_forward_forward)(
            &block->feed_forward, params, pass, second.normed, saved);
    else
        experts_forward(&block->experts, params, pass, pass_own_rows(pass, second.normed), saved,
                        again);
}

/* The rest of its branches. */
static Hidden finish(const Block *block, const Params *params, const Pass *pass,
                     const BlockBuffers *saved, bool again) {
    Hidden hidden = {.residual = residual_at(block, pass, second_norm(block, saved))};
    if (block->parallel_residual) {
        hidden = attention_branch(block, params, pass, hidden.residual, saved);
        hidden = hidden_add(pass, hidden, pass->output);
    }
    if (!block_has_mlp(block))
        return (Hidden){hidden.residual, .branch = experts_combine(&block->experts, pass, saved)};
    Branch branch = branch_at(block, pass, MASK_FEED_FORWARD);
    hidden.dropout = defer_dropout(block, pass, &branch);
    void *own = linear_branch_forward(block->feed_forward.down, branch, params, pass,
                                      saved->buffers[SAVED_GATED]);
    if (block_has_experts(block))
        beside_mlp_forward(&(BesideMlpPass){&block->beside, &block->experts, params, pass, saved},
                           again);
    if (block->post_norms)
        post_norm_forward(&block->feed_forward_post_norm, params, pass, own,
                          second_post_norm(saved));
    hidden.branch = own;
    return block->input_branch.size
               ? input_branch_forward(&block->input_branch, params, pass, hidden, saved)
               : hidden;
}

/* Of this rank's rows. */
static void *apply_scalar(const Block *block, const Params *params, const Pass *pass,
                          const void *in, void *out) {
    pass_scale(pass, (Scale){.tokens = pass->own_count,
                             .width = pass->hidden,
                             .weight = params_weight(params, block->scalar),
                             .in = in,
                             .out = out});
    return out;
}

Hidden block_forward(const Block *block, const Params *params, const Pass *pass, Hidden hidden) {
    bool keeps = !pass->batch.forward_only;
    const BlockBuffers *saved = activations_begin_forward(&pass->saved, block->layer, keeps);
    Fp8Block fp8;
    Pass within = fp8_forward_pass(pass, saved, &fp8);
    within.lows = saved->buffers[SAVED_LOWS];
    pass = &within;
    bool saves_to_the_end = block->post_norms || pass->fp8 || pass->lows;
    begin(block, params, pass, hidden, saved, false);
    if (!saves_to_the_end)
        activations_end_forward(&pass->saved, block->layer, keeps);
    hidden = finish(block, params, pass, saved, false);
    if (saves_to_the_end)
        activations_end_forward(&pass->saved, block->layer, keeps);
    if (block->scalar == NO_TENSOR)
        return hidden;
    return (Hidden){apply_scalar(block, params, pass, hidden.residual, pass->output),
                    .branch = apply_scalar(block, params, pass, hidden.branch,
                                           pass_own_rows(pass, pass->scratch->exchange))};
}

static void recompute_saved(const Block *block, const Params *params, const Pass *pass,
                            Recompute recompute, const BlockBuffers *saved) {
    if (recompute == RECOMPUTE_FULL) {
        begin(block, params, pass, (Hidden){.residual = first_norm(saved).input}, saved, true);
        if (block->post_norms)
            finish(block, params, pass, saved, true);
    } else if (recompute == RECOMPUTE_SELECTIVE) {
        norm_recompute(&block->attention_norm, params, pass, first_norm(saved));
        norm_recompute(&block->feed_forward_norm, params, pass, second_norm(block, saved));
        mixer_recompute(&block->mixer, params, pass, saved);
    }
}

/* What the backward pass of the norm after one of the block's branches applies for that branch. */
static RowDropout dropout_in_norm(const Block *block, const Pass *pass, MaskSite site) {
    if (!block || !block->drops_in_norms)
        return (RowDropout){0};
    Branch branch = branch_at(block, pass, site);
    return branch_dropout(&branch, pass);
}

/* As branch_backward(), where that norm may have left d_hidden after dropout in pass->output. */
static const void *branch_gradient(Branch branch, const Params *params, const Pass *pass,
                                   const void *d_hidden, bool is_dropped) {
    branch.dropout = is_dropped ? 0 : branch.dropout;
    return branch_backward(&branch, params, pass, is_dropped ? pass->output : d_hidden);
}

/* Gives the gradient of attention's result. */
static void *attention_branch_backward(const Block *block, const Params *params, const Pass *pass,
                                       const void *d_hidden, const BlockBuffers *saved) {
    Branch branch = branch_at(block, pass, MASK_ATTENTION);
    if (block->post_norms)
        d_hidden = post_norm_backward(&block->mixer_post_norm, params, pass,
                                      pass_own_rows(pass, d_hidden), first_post_norm(saved));
    const void *d_output = branch_gradient(branch, params, pass, d_hidden, block->drops_in_norms);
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

/* Of all that follows the MLP in a block with post_norms. Gives the gradient of the MLP's result.
 */
static const void *after_mlp_backward(const Block *block, const Params *params, const Pass *pass,
                                      void *d_own, const BlockBuffers *saved) {
    const Norm *norm = &block->feed_forward_post_norm;
    if (block->scalar != NO_TENSOR)
        apply_scalar(block, params, pass, d_own, d_own);
    if (block->input_branch.size)
        input_branch_backward(&block->input_branch, params, pass, d_own, saved);
    if (!block_has_experts(block))
        return post_norm_backward(norm, params, pass, d_own, second_post_norm(saved));
    norm_rows_backward(norm, params, pass, second_post_norm(saved), d_own, pass->output, false);
    return beside_mlp_backward(
        &(BesideMlpPass){&block->beside, &block->experts, params, pass, saved}, d_own);
}

/* Adds the whole branch's part to d_hidden. */
static void feed_forward_branch_backward(const Block *block, const Params *params, const Pass *pass,
                                         void *d_hidden, const BlockBuffers *saved) {
    Branch branch = branch_at(block, pass, MASK_FEED_FORWARD);
    const void *d_branch =
        block->post_norms
            ? after_mlp_backward(block, params, pass, pass_own_rows(pass, d_hidden), saved)
            : d_hidden;
    const void *d_down = branch_gradient(branch, params, pass, d_branch, block->is_dropped_above);
    const void *d_gate_up =
        feed_forward_backward(&block->feed_forward, params, pass, d_down, saved);
    bool gathers = !block->parallel_residual && !block->post_norms;
    Norm norm = block->feed_forward_norm;
    if (gathers && !block->branch_factor) /* its result is then the mixer's gradient */
        norm = norm_feeding(&norm, pass, mixer_output(&block->mixer), FP8_GRADIENT);
    branch_start_backward(block,
                          (NormedLinear){.norm = &norm,
                                         .linear = &block->feed_forward.gate_up,
                                         .norm_params = params,
                                         .linear_params = params,
                                         .kept = second_norm(block, saved),
                                         .gathers = gathers,
                                         .dropout = dropout_in_norm(block, pass, MASK_ATTENTION)},
                          pass, d_gate_up, d_hidden);
}

void block_backward_with(const Block *block, const Params *params, const Pass *pass,
                         Recompute recompute, const BlockBuffers *saved, void *d_hidden) {
    BlockBuffers buffers = *saved;
    buffers.lacks_gated = block_lacks_gated(block, recompute);
    saved = &buffers;
    Fp8Block fp8;
    Pass within = fp8_backward_pass(pass, saved, &fp8);
    within.lows = recompute == RECOMPUTE_FULL ? NULL : saved->buffers[SAVED_LOWS];
    pass = &within;
    recompute_saved(block, params, pass, recompute, saved);

    void *d_attended;
    if (block->parallel_residual) { /* both branches take the output's gradient as it came */
        d_attended = attention_branch_backward(block, params, pass, d_hidden, saved);
        feed_forward_branch_backward(block, params, pass, d_hidden, saved);
    } else {
        (block_has_mlp(block) ? feed_forward_branch_backward
                              : experts_branch_backward)(block, params, pass, d_hidden, saved);
        d_attended = attention_branch_backward(block, params, pass, d_hidden, saved);
    }
    const void *d_qkv = mixer_backward(&block->mixer, params, pass, d_attended, saved);
    branch_start_backward(
        block,
        (NormedLinear){.norm = &block->attention_norm,
                       .linear = mixer_input(&block->mixer),
                       .norm_params = params,
                       .linear_params = params,
                       .kept = first_norm(saved),
                       .gathers = block_gathers(block),
                       .dropout = dropout_in_norm(block->below, pass, MASK_FEED_FORWARD)},
        pass, d_qkv, d_hidden);
}

void *block_backward(const Block *block, const Params *params, const Pass *pass,
                     Recompute recompute, void *d_hidden) {
    const BlockBuffers *saved = activations_begin_backward(&pass->saved, block->layer);
    block_backward_with(block, params, pass, recompute, saved, d_hidden);
    activations_end_backward(&pass->saved, block->layer);
    return d_hidden;
}
