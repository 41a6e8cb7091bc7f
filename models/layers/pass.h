/* One micro-batch on its way through the model, forward and then backward.
 *
 * A Pass holds all that lasts between the two, so several can be in flight. What is dead between
 * one pass's work and the next's lies in the Scratch, which they share. Layers change neither
 * struct, only the buffers that they point to. Work is queued on STREAM_COMPUTE, but for some
 * exchanges, which end within their unit.
 *
 * With tensor parallelism each rank has some of the heads, feed-forward columns and vocabulary, and
 * between those it has some of the tokens (sequence parallelism): norms and the residual stream run
 * on its own tokens, which are gathered before a split matmul and reduce-scattered after the next.
 * That matmul's bias and dropout, and the gradient of every tensor that all ranks hold, also take
 * only its own tokens or heads, so each counts once in the sum over the ranks.
 *
 * With context parallelism all of that happens to one run of the micro-batch's tokens, and a pass's
 * `tokens` are those of the run. Only the mixers see whole sequences.
 */
#pragma once

#include "models/config/config.h"
#include "models/layers/activations.h"
#include "shard/parallel/context_run.h"
#include "shard/parallel/expert_parallel.h"
#include "shard/parallel/tensor_parallel.h"

/* What training asks of the routers. Both are on the device. */
typedef struct {
    /* Multiplies the gradient of each layer's and sequence's E · Σ fᵢ·Pᵢ. */
    const double *balance_scale;
    /* [layers, 1 + experts]. A layer's first forward pass adds its own tokens' part of those terms,
     * and then how many of them chose each expert. */
    double *totals;
} RouterAccount;

/* What an encoder takes besides the ids, for this tensor rank's tokens. */
typedef struct {
    const int32_t *types;                      /* [own] */
    const int32_t *positions, *position_order; /* [own], as embedding_backward takes them */
    const int32_t *labels;                     /* [own]: as in BatchExamples */
    const int32_t *label_pick;                 /* the arrays of a TokenPick of those */
} EncoderInputs;

/* A micro-batch of examples is one row, in which their documents lie end to end, and then a little
 * padding. Its arrays are on the device. Whatever a CUDA graph holds should go by `room` and not by
 * the counts, which differ in every micro-batch. */
typedef struct {
    int documents;         /* in each example; 0, like all the rest, where the samples are rows */
    int64_t room;          /* the most examples that a micro-batch has */
    int64_t count, tokens; /* that this one has, without the padding; they may be 0 */
    /* [room · documents + 1]: where each document starts, and the last ends. Example i has those
     * from i · documents on, and the documents past the last example are empty. */
    const int32_t *bounds;
    const int32_t *types;     /* [seq_len] */
    const int32_t *labels;    /* [seq_len]: an example's at its first token, else TARGET_MASKED */
    const int32_t *sequences; /* [seq_len]: the number of its document in the global batch */
} BatchExamples;

typedef struct KeptTokens KeptTokens; /* see kept_tokens.h */

/* The rows that a micro-batch of kept tokens was taken from, where those have their positions. */
typedef struct {
    const int32_t *places; /* by token; NULL for any other micro-batch */
    int64_t seq_len;
    Documents documents;
} WholeRows;

/* The model's inputs, on the device. All but `order` are of the whole micro-batch. */
typedef struct {
    int64_t rows, seq_len;
    const int32_t *inputs;  /* [rows · seq_len] */
    const int32_t *targets; /* likewise, or NULL: an id or TARGET_MASKED */
    const int32_t *order;   /* of this context rank's run, as embedding_backward takes it */
    Documents documents;    /* that attention and positions stay within */
    const int32_t *lengths; /* [rows]: the tokens before each one's padding; NULL for no padding */
    EncoderInputs encoder;
    BatchExamples examples;
    const KeptTokens *kept; /* by layer, on the host; NULL where no tokens are dropped */
    WholeRows whole;
    RouterAccount routers; /* NULLs, except in training a model with experts */
    /* On the device, for all that starts a gradient from the loss; NULL without fp16. */
    const float *loss_scale;
    /* Of dropout: the step's key, and where the rows lie in the global batch. */
    uint64_t mask_key;
    int64_t first_sequence, sequence_step;
    /* No backward pass follows, so nothing is kept, offloaded or dropped out. */
    bool forward_only;
    bool without_lora; /* with that: the frozen weights alone */
    /* With caches: the first token's position, which is where the last pass ended, or 0 to start
     * a new sequence. */
    int64_t first_position;
    int64_t whole_length; /* with that, of the sequence once it has all been fed; otherwise 0 */
} MicroBatch;

/* Of expert parallelism, or zeros without it. Each buffer has the rows of one round. */
typedef struct {
    ExpertParallel parallel;
    void *x[ROUNDS_IN_FLIGHT], *gate_up; /* of a round that is not kept */
    void *gated, *y[ROUNDS_IN_FLIGHT];
} RoundScratch;

/* Of a layer of experts. The last four exist only where there is a backward pass. */
typedef struct {
    RoundScratch rounds;
    int32_t *sizes;    /* [experts]: the rows of each */
    Event *counted;    /* those have reached the host */
    float *score_sums; /* [sequences, experts] */
    void *rows;        /* [own · chosen, hidden]: the inputs, sorted by expert */
    float *d_weights;  /* [own, chosen] */
    void *d_logits;    /* [own, experts] */
} ExpertScratch;

/* Of the linear layer in hand, in a run in FP8. */
typedef struct {
    Fp8 *rows;                  /* x forward, and d_y backward */
    Fp8 *d_transposed;          /* [its outputs, tokens padded] */
    Fp8 *matrix;                /* Wᵀ, or a W that was put together */
    const float *weight_scales; /* the inverse scales of Fp8Weights */
} Fp8Scratch;

/* Of the linear layer in hand, where activations are quantised. */
typedef struct {
    int bits;      /* 0 until that begins */
    void *values;  /* [its rows, its inputs] */
    float *amaxes; /* [tokens], with tensor ranks */
} RoundingScratch;

/* Of a model that drops tokens. */
typedef struct {
    int64_t granule; /* a shorter row has less padding than this */
    void *stream;    /* [own, hidden] */
    void *taken;     /* [kept_room(), hidden], where ranks share the tokens */
    void *d_kept;    /* like d_hidden */
} DroppingScratch;

typedef struct {
    int64_t positions;   /* of the longest sequence */
    int64_t padding;     /* the most documents that pad a row of examples */
    float *rope;         /* [positions, rotary size] */
    float *sliding_rope; /* the same where sliding layers have settings of their own, or NULL */
    float *long_rope;    /* and for LongRoPE, where a sequence can be long enough */
    void **caches;       /* by layer, what its mixer carries from pass to pass; or NULL */
    void *exchange;      /* [tokens, hidden]: matmuls' results on their way to their owners */
    void *d_hidden;      /* [tokens, hidden] */
    void *d_attended, *d_qkv;
    void *one_hot;           /* [own, an encoder's token types, padded] */
    void *d_loans[KV_LOANS]; /* like a pass's loans */
    void *layer_exchange;    /* [tokens, layers · a layer's inputs] */
    void *d_layer_inputs;    /* like a pass's layer_inputs */
    ExpertScratch experts;
    Fp8Scratch fp8;
    RoundingScratch rounding;
    DroppingScratch dropping;
    void *matrix, *bias; /* a linear layer's, where they have to be put together */
    void *low, *d_low;   /* [tokens, LoRA's rank · pairs] */
    void *dropped;       /* [tokens, a layer's inputs], for LoRA's dropout */
} Scratch;

/* The most that a block has of FP8 layers, and that one of those has of inputs, outputs and
 * elements. */
typedef struct {
    int64_t layers, in, out, matrix;
    int64_t trained_in;  /* the rows of SAVED_FP8_INPUTS */
    int64_t trained_out; /* the most of a layer whose matrix trains */
    bool casts_matrix;   /* some layer's is put together */
} Fp8Needs;

/* The sizes of the last of those in elements, or for a token. */
typedef struct {
    int64_t matrix, bias, low, dropped, rounded;
    Fp8Needs fp8;
} LinearNeeds;

typedef struct Fp8Block Fp8Block; /* see linear_fp8.h */

/* What buffers are sized by: a micro-batch, and the positions of the longest sequence, which for
 * examples is a document. */
typedef struct {
    DType dtype;
    int64_t rows, seq_len, positions;
    int64_t tokens;    /* the most that a context rank has of those rows · seq_len */
    int64_t documents; /* the most in a row of examples, but for its padding; otherwise 0 */
    int64_t padding;   /* as a Scratch's */
} PassSize;

/* Those that a router balances one by one: the rows, or the documents of examples. */
static inline int64_t pass_size_sequences(const PassSize *size) {
    return size->documents ? size->documents : size->rows;
}

typedef struct {
    Device *device;
    DType dtype;
    int64_t hidden; /* the model's width */
    TensorParallel *parallel;
    const Scratch *scratch;

    MicroBatch batch;
    int64_t tokens;                      /* this context rank's, of rows · seq_len */
    int64_t first_token;                 /* where they start in the micro-batch */
    int64_t share, own_first, own_count; /* of those: a tensor rank's at most, and this rank's */
    Activations saved;
    void *output;          /* [own, hidden]: the residual stream where no block's norm keeps it */
    void *loans[KV_LOANS]; /* [tokens, keys and values] that a layer lends to later ones */
    /* [own, layers · size]: the layers' own inputs, and their projected term before its norm. */
    void *layer_inputs, *layer_projected;
    void *lows;            /* the running block's SAVED_LOWS, or NULL: see lora.h */
    void *embedded;        /* [own, hidden]: what that was projected from, or an encoder's sum */
    float *embedded_scale; /* of the norm of that sum */
    int32_t *expert_rows; /* [layers, expert ranks, experts] on the host: the rows routed to each */
    Fp8Block *fp8;        /* within a block, in a run in FP8; otherwise NULL */
} Pass;

/* Gives the pass its next micro-batch, which is no larger than it was laid out for. */
void pass_begin(Pass *pass, const MicroBatch *batch);

/* Of a micro-batch of so many tokens, those that this rank's pass will have as its own. */
ContextRun pass_own_run(const Mesh *mesh, int64_t tokens);

/* The pass for a linear layer that no rank splits, and that takes only this rank's tokens. */
Pass pass_own_tokens(const Pass *pass);

static inline const Mesh *pass_mesh(const Pass *pass) {
    return pass->parallel->mesh;
}

/* Of all context ranks together. */
static inline int64_t pass_all_tokens(const Pass *pass) {
    return pass->batch.rows * pass->batch.seq_len;
}

static inline PassSize pass_size(const Pass *pass) {
    return (PassSize){pass->dtype,
                      pass->batch.rows,
                      pass->batch.seq_len,
                      pass->scratch->positions,
                      context_run_most(pass_mesh(pass), pass_all_tokens(pass)),
                      pass->batch.examples.room * pass->batch.examples.documents,
                      pass->scratch->padding};
}

/* Where this tensor rank's own tokens start in the micro-batch. */
static inline int64_t pass_first_own_token(const Pass *pass) {
    return pass->first_token + pass->own_first;
}

/* The ids of the pass's tokens. */
static inline const int32_t *pass_inputs(const Pass *pass) {
    return pass->batch.inputs + pass->first_token;
}

static inline const int32_t *pass_targets(const Pass *pass) {
    return pass->batch.targets + pass->first_token;
}

/* A [tokens, hidden] buffer from a token on, and from this rank's first. */
void *pass_rows(const Pass *pass, const void *buffer, int64_t token);
void *pass_own_rows(const Pass *pass, const void *buffer);
/* Between [own, hidden] buffers, which may be the same. */
void pass_copy_own_rows(const Pass *pass, void *to, const void *from);
/* A factor as transformers has it where it takes the type of the weights. */
float pass_rounded(const Pass *pass, double factor);
/* Queues a Scale in the pass's type, with a factor of 1 and dense rows where those are left 0. */
void pass_scale(const Pass *pass, Scale op);
/* These describe and queue an exchange of a [tokens, hidden] buffer among the tensor ranks. */
Exchange pass_exchange_of(const Pass *pass, ExchangeKind kind, void *buffer, bool beside);
void pass_exchange(const Pass *pass, ExchangeKind kind, void *buffer, bool beside);

/* The places in a layer that have dropout masks of their own. The embedding counts as layer 0's. */
typedef enum {
    MASK_EMBEDDING,
    MASK_PROBABILITIES,
    MASK_ATTENTION,
    MASK_FEED_FORWARD,
    MASK_SITES
} MaskSite;

MaskPlace pass_mask_place(const Pass *pass, int layer, MaskSite site);
/* Each of LoRA's A tensors has a mask too. */
MaskPlace pass_adapter_mask_place(const Pass *pass, int tensor);
/* 0 in a pass that is forward only. */
float pass_dropout(const Pass *pass, double rate);
