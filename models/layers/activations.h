/* The buffers that a block's forward pass leaves for its backward pass.
 *
 * Activation checkpointing decides which of them each block keeps; the others exist once, for all
 * blocks and passes, and are computed again. With offload, only the last few blocks' kept buffers
 * stay on the device, in a ring: the rest go to pinned host memory on STREAM_DOWNLOAD and come back
 * on STREAM_UPLOAD. Where several passes are in flight they share that ring, and each keeps only
 * its last block on the device, so that its backward pass can start at once.
 */
#pragma once

#include "kernels/arena.h"

/* `tokens` is those of this context rank, and `own` is this tensor rank's part of them. */
typedef enum {
    SAVED_INPUT,         /* [own, hidden] */
    SAVED_INPUT_SCALE,   /* [own] of fp32: 1 / RMS; for LayerNorm, then the means */
    SAVED_INPUT_NORMED,  /* [tokens, hidden] */
    SAVED_RAW_HEADS,     /* the queries, then the keys, before their own norm, if they have one */
    SAVED_HEAD_SUMS,     /* [4, tokens] of fp32, where those norms span the heads */
    SAVED_UNCLIPPED,     /* [tokens, qkv width], before they are clipped, if they are */
    SAVED_RAW_VALUES,    /* before their own norm, if they have one */
    SAVED_PROJECTED,     /* the first matmul's result where that is narrower than QKV; never kept */
    SAVED_QKV,           /* [tokens, qkv width], rotated */
    SAVED_ATTENDED,      /* [tokens, heads · head size] */
    SAVED_LOG_SUM_EXP,   /* [batch, heads, seq_len] of fp32 */
    SAVED_MIDDLE,        /* [own, hidden]: after attention, unless the residual is parallel */
    SAVED_MIDDLE_SCALE,  /* like SAVED_INPUT_SCALE */
    SAVED_MIDDLE_NORMED, /* [tokens, hidden] */
    SAVED_GATE_UP,       /* [tokens, 2 · feed-forward], or half of that with no gate */
    SAVED_GATED,         /* [tokens, feed-forward] */
    SAVED_LOWS,          /* [tokens, LoRA's rank · pairs] of each linear layer in turn */

    /* A gated delta layer also uses SAVED_QKV for all that its input layer gives, and
     * SAVED_RAW_HEADS for the rule's result. */
    SAVED_CONVOLVED, /* [tokens, the width of its q, k and v] */
    SAVED_UNGATED,   /* like SAVED_ATTENDED, before its gate or gated attention's */

    /* With context parallelism SAVED_QKV, SAVED_LOG_SUM_EXP and SAVED_CONVOLVED have all the
     * micro-batch's tokens and this rank's share of the heads, as the first of these has. */
    SAVED_CORE_RESULT, /* what attention or the delta rule gives */
    SAVED_GATE,        /* [tokens, heads · head size]: the gate on that */
    SAVED_TOKEN_QKV,   /* [tokens, qkv width], or its gradient; never kept */
    SAVED_PACKED,      /* heads sorted by rank; never kept */

    /* Of latent attention, whose input layer fills SAVED_PROJECTED. */
    SAVED_LATENTS,        /* [tokens, KV rank], then [tokens, query rank] */
    SAVED_LATENT_SCALES,  /* [2, tokens] of fp32 */
    SAVED_LATENTS_NORMED, /* like SAVED_LATENTS */
    SAVED_EXPANDED,       /* what the latents expand into, or its gradient; never kept */

    /* Of a mixture of experts, whose shared expert uses SAVED_GATE_UP and SAVED_GATED. */
    SAVED_ROUTE_SCORES,   /* [own, experts] of fp32 */
    SAVED_ROUTE_WEIGHTS,  /* [own, chosen] of fp32 */
    SAVED_ROUTE_CHOICES,  /* [own, chosen] of int32 */
    SAVED_ROUTE_PLACES,   /* the same: each choice's row among those sorted by expert */
    SAVED_ROUTE_COUNTS,   /* [batch, experts] of fp32: each whole sequence's choices */
    SAVED_EXPERT_GATE_UP, /* [own · chosen, 2 · an expert's width] */
    SAVED_EXPERT_GATED,   /* [own · chosen, an expert's width] */
    SAVED_EXPERT_OUTPUT,  /* [own · chosen, hidden], before the weights */
    /* With expert parallelism: the inputs of the kept rounds, whose rows gate_up has too. */
    SAVED_EXPERT_RECEIVED,
    SAVED_SHARED_OUTPUT, /* [own, hidden], before its gate */
    SAVED_SHARED_GATE,   /* [own]: that gate's logits */

    /* Where a norm ends each branch: its input, [own, hidden], and its 1 / RMS. */
    SAVED_MIXER_BRANCH,
    SAVED_MIXER_BRANCH_SCALE,
    SAVED_FEED_FORWARD_BRANCH,
    SAVED_FEED_FORWARD_BRANCH_SCALE,

    /* Where experts run beside the MLP: [own, hidden] each, and then the 1 / RMS of four norms. */
    SAVED_ROUTER_INPUT,
    SAVED_EXPERTS_INPUT,
    SAVED_MIXTURE,
    SAVED_MLP_OUTPUT,
    SAVED_BESIDE_SCALES,

    /* Of the branch that takes a layer's own inputs. */
    SAVED_LATE,         /* [own, hidden]: the stream before it */
    SAVED_LATE_GATE_UP, /* [own, 2 · their size] */
    SAVED_LATE_GATED,   /* [own, their size] */
    SAVED_LATE_BRANCH,  /* [own, hidden], before its norm */
    SAVED_LATE_BRANCH_SCALE,

    /* Where an encoder drops tokens: like SAVED_INPUT and its scale, for all tokens; always kept.
     */
    SAVED_BELOW,
    SAVED_BELOW_SCALE,

    /* In FP8, for each linear layer in turn: */
    SAVED_FP8_SCALES, /* its Fp8Scales; always kept */
    SAVED_FP8_INPUTS, /* [its inputs, tokens padded] in E4M3 */
    SAVED_COUNT,
} Saved;

/* Blocks take turns in the same buffers, so each is as large as any block needs it. */
static inline void saved_need(int64_t bytes[SAVED_COUNT], Saved saved, int64_t needed) {
    bytes[saved] = max64(bytes[saved], needed);
}

/* A buffer on the device that the plan counts among the activations, saved or not. */
static inline void *activations_take(Arena *arena, int64_t bytes) {
    return arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, bytes);
}

typedef enum {
    RECOMPUTE_NONE,
    RECOMPUTE_SELECTIVE, /* the norms and the activation, which have no matmul */
    RECOMPUTE_FULL,      /* all but the block's input and its router's choices */
} Recompute;

const char *recompute_name(Recompute recompute);

typedef struct {
    void *buffers[SAVED_COUNT];
    /* In a backward pass: SAVED_GATED and SAVED_EXPERT_GATED were not kept, and have not been
     * computed again, since the activation's own backward pass gives them for less. */
    bool lacks_gated;
} BlockBuffers;

typedef struct {
    int first, count;
} LayerRange;

typedef struct {
    int layers; /* the most that keep anything in one pass */
    int passes; /* in flight at once */
    int64_t bytes[SAVED_COUNT];
    /* In FP8 the normed and gated values are kept only where this is true. SAVED_FP8_INPUTS stands
     * for the others. */
    bool read_in_bf16[SAVED_COUNT];
    Recompute recompute;
    bool training;   /* false keeps nothing */
    int horizon;     /* blocks fetched back ahead of the one in use; 0 for no offload */
    Sharers sharers; /* of the norms' results, which tensor ranks gather */
} ActivationSettings;

typedef struct {
    BlockBuffers block;
    Event *left, *returned;
} ActivationSlot;

typedef struct {
    Device *device;
    ActivationSettings settings;
    int64_t moved[SAVED_COUNT]; /* the bytes of each buffer that offload moves; at first, all */
    ActivationSlot *slots;      /* its own */
    ActivationSlot *ring;       /* those or, if it is shared, the first pass's after its first */
    BlockBuffers *on_host;      /* by layer from the first, for those that leave the device */
    int ring_size;
    int first, offloaded; /* of the layers that are assigned */
    Event *computed;
} Activations;

/* The buffers that are not kept are those of `shared`, the first pass, unless that is NULL. */
void activations_lay_out(Activations *activations, const ActivationSettings *settings,
                         const Activations *shared, Arena *arena);
void activations_free(Activations *activations);
/* How many of a pass's layers leave the device, and the bytes of each. */
int activations_offloaded(const ActivationSettings *settings, int layers);
int64_t activations_kept_bytes(const ActivationSettings *settings);

/* Names the layers that keep anything from now on: no backward pass reaches the ones below. */
void activations_assign(Activations *activations, LayerRange layers);

/* Each pass over a block on STREAM_COMPUTE goes between a begin and an end. Blocks that keep
 * nothing all use one slot. */
const BlockBuffers *activations_begin_forward(const Activations *activations, int layer,
                                              bool keeps);
void activations_end_forward(const Activations *activations, int layer, bool keeps);
const BlockBuffers *activations_begin_backward(const Activations *activations, int layer);
void activations_end_backward(const Activations *activations, int layer);
