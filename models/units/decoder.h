/* The decoder's units: the embedding, the blocks and the head, forward and backward, by hand.
 *
 * Work is queued on STREAM_COMPUTE, but for some exchanges, which end within their unit. A unit is
 * given its whole flat weights and gradients and knows nothing of how they are sharded. Units run
 * in order, and pass the residual stream along inside the Decoder: a unit leaves its last branch
 * unadded, and the next one adds it while it normalises.
 *
 * With tensor parallelism each rank has some of the heads, feed-forward columns and vocabulary, and
 * between those it has some of the tokens: norms and the residual stream run on its own tokens,
 * which are gathered before a split product and reduce-scattered after the next. That product's
 * bias and dropout, and the gradient of every tensor that all ranks hold, also take only its own
 * tokens or heads, so each counts once in the sum over the ranks.
 *
 * Every pass is decoder_begin(), embedding_forward() and block_forward() for each layer, and then:
 *   to train     head_forward_backward(), block_backward() in reverse, and embedding_backward();
 *   to evaluate  head_score(), on a micro-batch that is forward_only;
 *   to generate  head_last_logits(), on a decoder with a cache.
 */
#pragma once

#include "models/config/config.h"
#include "models/layers/activations.h"
#include "shard/parallel/reducer.h"
#include "shard/parallel/tensor_parallel.h"

enum { DECODER_OTHER_LENGTHS = 8 };

typedef struct {
    DType dtype, gradient_dtype;
    int64_t rows, seq_len;                        /* of the largest micro-batch */
    int64_t other_lengths[DECODER_OTHER_LENGTHS]; /* that decoder_set_length() may get; else 0 */
    int64_t loss_bytes;   /* the most that the logits of one chunk may take */
    bool training;        /* false has no buffers for a backward pass */
    bool document_mask;   /* every micro-batch has documents */
    bool evaluation_mask; /* even if not, one that is forward_only may have */
    Recompute recompute;
    int offload_horizon; /* 0 for no offload */
    /* Positions of one sequence whose keys and values are kept between passes, or 0. A cache needs
     * one row, one tensor rank, and no training or documents; seq_len is then the most tokens in
     * one pass. */
    int64_t cache_positions;
} DecoderSettings;

/* A micro-batch on the device. */
typedef struct {
    int64_t rows, seq_len;
    const int32_t *inputs, *targets; /* [rows · seq_len] */
    const int32_t *order;            /* as embedding_backward takes it */
    Documents documents;             /* that attention and positions stay within */
    bool document_mask;              /* they are read only with this, or with the settings' */
    float loss_scale, z_loss;
    StepTotals *totals;
    /* Of dropout: the step's key, and where the rows lie in the global batch. */
    uint64_t mask_key;
    int64_t first_sequence, sequence_step;
    /* No backward pass follows, so nothing is kept, offloaded or dropped out, and `order` and
     * `loss_scale` are not needed. A decoder that is not for training implies it. */
    bool forward_only;
    /* With a cache: the first token's position. The tokens before it are those that earlier passes
     * last put at their positions, so 0 starts a new sequence. */
    int64_t first_position;
} MicroBatch;

typedef struct {
    const ModelConfig *config;
    const Layout *layout;
    Device *device;
    DecoderSettings settings;
    TensorParallel parallel;
    AttentionShape attention; /* of this rank, at the largest micro-batch, in a windowed layer */
    int64_t chunk;            /* tokens whose logits exist at once */

    MicroBatch batch;
    int64_t tokens;                      /* rows · seq_len */
    int64_t share, own_first, own_count; /* tokens a rank at most, and this rank's */
    const void *residual;                /* the stream so far is this plus `exchange`'s own rows */

    Activations activations;
    float *rope;                 /* [positions, rotary size] */
    void *cache;                 /* [layers, cache_positions, 2 · key/value heads · head size] */
    void *exchange;              /* [tokens, hidden]: products on their way to their owners */
    void *final, *final_normed;  /* [own, hidden] and [tokens, hidden] */
    float *final_scale;          /* like SAVED_INPUT_SCALE */
    void *logits;                /* [chunk, this rank's vocabulary, padded] */
    LogitStatistics *statistics; /* [tensor ranks, chunk] */
    float *losses;               /* [2, tokens]: the losses, then the hits */
    void *d_residual;            /* [tokens, hidden] */
    void *d_attended, *d_qkv;
    void *workspace;
    int64_t prepared_length;
} Decoder;

void decoder_lay_out(Decoder *decoder, const ModelConfig *config, const Layout *layout,
                     const DecoderSettings *settings, const DeviceSettings *device, Arena *arena);
/* Prepares the device and fills the tables, through `staging`, which is MEMORY_HOST. */
Status decoder_prepare(Decoder *decoder, void *staging, int64_t staging_bytes);
/* What the back end would refuse of it at any of its lengths. It needs no device. */
Status decoder_check(const Decoder *decoder, const Backend *backend, const DeviceSettings *device);
/* Prepares the device for micro-batches of another length; if it is another, that waits for it. */
Status decoder_set_length(Decoder *decoder, int64_t seq_len);
void decoder_free(Decoder *decoder);

void decoder_begin(Decoder *decoder, const MicroBatch *batch);

void embedding_forward(Decoder *decoder, const void *weights);
void block_forward(Decoder *decoder, int layer, const void *weights);

/* The head's own unit has the final norm; its matrix is in the embedding's unit if tied. */
typedef struct {
    const void *weights, *matrix_weights;
    GradientTarget gradients, matrix_gradients;
} HeadUnits;

/* Forward and backward together, a chunk of tokens at a time. Adds the loss to the totals. */
void head_forward_backward(Decoder *decoder, const HeadUnits *units);
/* Forward only. Adds this rank's share of the loss, the targets and the hits to the totals: summed
 * over the tensor ranks, they count each token once. Takes no gradients in `units`. */
void head_score(Decoder *decoder, const HeadUnits *units);
/* Leaves the last token's logits in row 0 of `logits`. */
void head_last_logits(Decoder *decoder, const HeadUnits *units);

void block_backward(Decoder *decoder, int layer, const void *weights, GradientTarget gradients);
void embedding_backward(Decoder *decoder, GradientTarget gradients);

/* What this rank sends along the tensor axis for one micro-batch. */
int64_t decoder_planned_bytes(const Decoder *decoder);
