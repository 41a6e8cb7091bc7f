/* A transformer block: x += mixer(norm(x)), then x += feed_forward(norm(x)). With a parallel
 * residual both norms take the block's input. Each branch may end in a norm too, or only in one.
 * block_declare.c has its tensors, block_sizes.c what the plan asks, and block.c the passes. */
#pragma once

#include "models/layers/experts/beside_mlp.h"
#include "models/layers/mixers/mixer.h"
#include "models/layers/per_layer/input_branch.h"

typedef struct Block {
    int layer;
    bool parallel_residual;
    /* A branch is added to its norm's result, and not to the stream. That makes BERT's post-norm
     * layers, cut one norm earlier: a block's first norm is the one that ends the layer below, and
     * has its name. The first block has none, and the head has the last layer's. */
    bool normed_residual;
    Norm attention_norm, feed_forward_norm;
    bool after_cut; /* its input's gradient leaves for another stage, so it is not gathered */
    /* With these only a rank's own rows of the stream's gradient are read, here and in the other
     * blocks, and so only the first block gathers it. */
    bool post_norms;
    Norm mixer_post_norm, feed_forward_post_norm;
    float branch_factor; /* 0 for none */
    Mixer mixer;
    FeedForward feed_forward;
    Experts experts;            /* in its place or beside it, if block_has_experts() */
    int output_bias, down_bias; /* of the two branches, or NO_TENSOR */
    double residual_dropout;
    /* The backward pass of a norm applies the dropout of the branch before it: the second norm's
     * does if this is set, and the first's for the block `below`, unless that is NULL. */
    bool drops_in_norms;
    const struct Block *below;
    bool is_dropped_above; /* it is the next block's `below` */
    int64_t low_width;     /* of SAVED_LOWS */
    /* These three come only with post_norms. */
    BesideMlp beside; /* if it has both an MLP and experts */
    InputBranch input_branch;
    int scalar; /* that multiplies its output, or NO_TENSOR */
} Block;

static inline bool block_has_experts(const Block *block) {
    return block->experts.router.spec.count > 0;
}

static inline bool block_has_mlp(const Block *block) {
    return block->feed_forward.gate_up.part_count > 0;
}

/* Of its output's gradient, rather than this tensor rank's own alone. */
static inline bool block_reads_all_rows(const Block *block) {
    return block_has_mlp(block) && !block->post_norms;
}

/* Whether its backward pass ends by making its input's gradient whole on every tensor rank. An
 * encoder's embedding begins with a norm's backward pass, which takes a rank's own rows. */
static inline bool block_gathers(const Block *block) {
    return !block->after_cut && (block->layer == 0 ? !block->normed_residual : !block->post_norms);
}

/* Whether a backward pass starts without the activation's result. Experts and norms that end the
 * branch need the last matmul again, so there full recomputation does give it. */
static inline bool block_lacks_gated(const Block *block, Recompute recompute) {
    return recompute == RECOMPUTE_SELECTIVE ||
           (recompute == RECOMPUTE_FULL && block_has_mlp(block) && !block->post_norms);
}

Block block_declare(const Declaration *at, int layer, const LayerSpec *spec);
/* Raises the sizes of the saved activations to what it needs at that size. */
void block_need_bytes(const Block *block, const PassSize *size, int tensor_ranks,
                      int64_t bytes[SAVED_COUNT]);
/* The same for the scratch of its linear layers. */
void block_need_scratch(const Block *block, const Params *params, LinearNeeds *needs);
/* Adds what it saves in a run in FP8. */
void block_need_fp8(const Block *block, const Params *params, const PassSize *size,
                    ActivationSettings *saved);
/* How often training exchanges a micro-batch's hidden states among the tensor ranks in it. */
int block_exchanges(const Block *block, Recompute recompute);
int block_forward_exchanges(const Block *block); /* of those */
/* What a tensor rank sends besides, in each pass over the block: forward, again or backward. */
int64_t block_sum_bytes(const Block *block, int64_t tokens, int tensor_ranks);

Hidden block_forward(const Block *block, const Params *params, const Pass *pass, Hidden hidden);
/* Takes the gradient of its output, [tokens, hidden], and turns it into that of its input. First
 * it computes again what `recompute` did not keep. */
void *block_backward(const Block *block, const Params *params, const Pass *pass,
                     Recompute recompute, void *d_hidden);
/* The same, for a caller that begins and ends the pass over `saved` itself. */
void block_backward_with(const Block *block, const Params *params, const Pass *pass,
                         Recompute recompute, const BlockBuffers *saved, void *d_hidden);
