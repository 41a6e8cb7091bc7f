/* A model on one rank of a mesh: its units, this rank's shards of its parameter groups, and the
 * buffers of the passes that run on it. Training, evaluation and generation differ only in its
 * settings.
 *
 * In a pipeline a rank holds only the units of its own stages, which are its chunks. A Pass keeps
 * what one micro-batch leaves in one chunk, from its forward turn to its backward turn.
 */
#pragma once

#include "models/compression/compressed_weights.h"
#include "models/compression/pruning.h"
#include "models/units/decoder.h"

enum { MAX_OTHER_LENGTHS = 8 };

/* Micro-batches of examples are one row, of any length up to the settings' seq_len. */
typedef struct {
    int64_t documents;      /* in a row, at most */
    int64_t longest, usual; /* a document's length at most, and on average */
    int64_t granule;        /* no row has more padding */
} ExampleSizes;

/* Of token dropping, or zeros. */
typedef struct {
    int64_t fewest;  /* that a sequence keeps */
    int64_t granule; /* the shorter rows' lengths are multiples of it, except with examples */
} DroppingSizes;

typedef struct {
    DType dtype; /* of activations */
    bool fp8;    /* with bf16: the blocks' linear layers multiply in FP8 */
    ParamGroupSpec groups[MAX_PARAM_GROUPS];
    int group_count;
    const int *group_of; /* by tensor */
    Stages stages;       /* zeroed for one stage */

    int64_t rows, seq_len;                    /* of the largest micro-batch */
    int64_t other_lengths[MAX_OTHER_LENGTHS]; /* that micro-batches may have; the rest are 0 */
    ExampleSizes examples;                    /* zeros where they are rows of one length */
    DroppingSizes dropping;
    int passes;           /* in flight at once, of any chunks */
    bool backward;        /* false has no buffers for a backward pass */
    bool document_mask;   /* every micro-batch has documents */
    bool evaluation_mask; /* even if not, one that is forward only may have */
    bool no_dropout;      /* whatever the configuration says */
    bool weighs_scores;   /* the head is given a Weigher */
    Recompute recompute;
    int offload_horizon; /* 0 for no offload */
    int64_t logit_bytes; /* as head_lay_out() takes it, unless training asks for more */
    /* Positions of one sequence that a KV cache holds, or 0. A cache needs one row, one tensor
     * rank, and no backward pass or documents; seq_len is then the most tokens in one pass. */
    int64_t cache_positions;
    /* A device has one workspace. A guest takes none, and is laid out first: the model that names
     * it then sizes, checks and prepares the device for both. A guest's head is laid out after
     * that. */
    bool is_guest;
    const struct ShardedModel *guest;
} ModelSettings;

/* A forward or backward pass of one micro-batch through one of this rank's stages. */
typedef struct {
    int chunk, pass;
    bool backward;
    bool is_extra; /* it goes forward ahead of the micro-batch's own turn */
} Turn;

#define NO_TURN ((Turn){.chunk = -1})

/* The way that a turn goes, along which units are gathered ahead of the one in use. */
typedef enum { TOWARD_EMBEDDING = -1, TOWARD_HEAD = 1 } Prefetch;

/* Of a micro-batch's rows. */
typedef struct {
    int64_t whole;
    int64_t kept; /* in the layers that drop tokens, or 0 */
} RowLengths;

/* It holds pointers into itself, so it stays where it was laid out. */
typedef struct ShardedModel {
    const ModelConfig *config;
    ModelConfig undropped; /* what that points to, with no_dropout */
    ModelSettings settings;
    Device *device;
    TensorTable table;
    Decoder decoder;
    /* Those of the settings, and then any that compressed matrices, FP8 matrices or a pipeline's
     * tied tensors move to. */
    ParamGroup groups[MAX_PARAM_GROUPS];
    int group_count;
    Fp8Weights fp8_weights;
    CompressedWeights compressed;
    Pruner pruner;
    bool is_compressing; /* the configuration's compression has begun */
    int lowest_trained;  /* the unit at which a backward pass ends */

    TensorParallel parallel;
    Scratch scratch;
    Pass *passes;
    float *discard;  /* as Params has it */
    void *workspace; /* the back end's */
    RowLengths prepared;
    Turn next; /* after the one that is being queued */
} ShardedModel;

/* The most tokens that a pass has: a context rank's part of the largest micro-batch. */
static inline int64_t sharded_model_tokens(const ShardedModel *model) {
    return context_run_most(model->parallel.mesh, model->settings.rows * model->settings.seq_len);
}

/* Of a row, which is what time and traffic are planned by. */
static inline int64_t sharded_model_usual_length(const ShardedModel *model) {
    const ExampleSizes *examples = &model->settings.examples;
    return examples->documents ? examples->documents * examples->usual : model->settings.seq_len;
}

/* The length, with padding, of rows that keep so many of their `seq_len` tokens. */
static inline int64_t sharded_model_kept_length(const ShardedModel *model, int64_t seq_len,
                                                int64_t kept) {
    return min64(round_up(kept, model->settings.dropping.granule), seq_len);
}

static inline Stage sharded_model_stage(const ShardedModel *model, int chunk) {
    const Stages *stages = &model->settings.stages;
    return stages_at(stages,
                     stages_index(stages, model->parallel.mesh->place[AXIS_PIPELINE], chunk));
}

/* Whether the unit is in one of this rank's stages. */
static inline bool sharded_model_holds(const ShardedModel *model, int unit) {
    return stages_holds(&model->settings.stages, model->parallel.mesh->place[AXIS_PIPELINE], unit);
}

/* The layers of a chunk that a backward pass goes through. */
LayerRange sharded_model_backward_layers(const ShardedModel *model, int chunk);
/* The units whose weights a turn gathers, which may be NO_TURN. */
UnitWalk sharded_model_walk(const ShardedModel *model, Turn turn);
/* What buffers are sized by, for micro-batches of that length. */
PassSize sharded_model_pass_size(const ShardedModel *model, int64_t seq_len);
/* Of the residual stream, for a tensor rank's tokens of the largest micro-batch. */
int64_t sharded_model_stream_bytes(const ShardedModel *model);
/* What its head is laid out with. */
int64_t sharded_model_logit_bytes(const ShardedModel *model);
/* Raises the saved activations to what a layer needs in the largest micro-batch. */
void sharded_model_need_saved(const ShardedModel *model, int layer, ActivationSettings *saved);

/* After pass_begin(): offload moves only what that micro-batch fills. */
void sharded_model_fit_offload(const ShardedModel *model, Pass *pass);

/* Without a device in the arena it only counts. With one, a failure sticks to it. */
void sharded_model_lay_out(ShardedModel *model, const ModelConfig *config, const Mesh *mesh,
                           const ModelSettings *settings, const DeviceSettings *device,
                           Arena *arena);
void sharded_model_free(ShardedModel *model);
/* What the back end would refuse of it at any of its lengths. It needs no device. */
Status sharded_model_check(const ShardedModel *model, const Backend *backend,
                           const DeviceSettings *device);
/* The largest workspace that the back end needs at any of those lengths. */
int64_t sharded_model_workspace_bytes(const ShardedModel *model, const Backend *backend,
                                      const DeviceSettings *device);
/* What this rank sends in a training step of those turns. */
Traffic sharded_model_planned_traffic(const ShardedModel *model, const Turn *turns, int64_t count);
/* The part of that which is one turn's activations. A backward turn is `resident` if it directly
 * follows its own forward turn, so that its last block need not be recomputed. */
Traffic sharded_model_turn_traffic(const ShardedModel *model, Turn turn, bool resident);
/* What a head that goes only forward sends to tensor ranks for a micro-batch, with so many bytes of
 * statistics for each token; 0 on a rank without the head. */
int64_t sharded_model_head_traffic(const ShardedModel *model, int64_t token_bytes);

/* Readies the device, and fills the tables. */
Status sharded_model_prepare(ShardedModel *model);
/* Readies it for micro-batches of other lengths; if they are others, that waits for the device.
 * What is made for the longest row of examples serves them all. */
Status sharded_model_set_lengths(ShardedModel *model, RowLengths lengths);
/* Fills every group as state_fill() does. */
Status sharded_model_load(ShardedModel *model, StateFill fill, StateSource source, void *context);

typedef enum { COMPRESS_LATER, COMPRESS_NOW, COMPRESS_WITH_LOADED_MASKS } CompressionStart;

/* Makes the weights that passes use, if those are compressed or in FP8. All ranks call it once all
 * have loaded, and again to begin a compression that was left for later. */
Status sharded_model_ready_weights(ShardedModel *model, CompressionStart start);
/* The same for those that train, after each update. */
void sharded_model_renew_weights(const ShardedModel *model);

/* Gives the turn's pass. A model of one stage and one pass needs no such call. Weights are
 * prefetched on into the `next` turn, which may be NO_TURN and need not come. */
Pass *sharded_model_begin_turn(ShardedModel *model, Turn turn, Turn next);

/* A unit's whole weights, for work queued from now until the next call for a block. A turn asks
 * for the units of its walk, in order. */
Params sharded_model_gather(ShardedModel *model, int unit, Prefetch prefetch);
/* Forgets what has been gathered, once an update has been queued. */
void sharded_model_reshard(ShardedModel *model);

/* The most terms that one backward pass adds to an element of the unit's gradients. */
int64_t sharded_model_gradient_terms(const ShardedModel *model, int unit);
/* Between these two, a backward pass writes the unit's gradients through `params`. They fill in the
 * accumulation's terms. */
void sharded_model_open_gradients(ShardedModel *model, int unit, Accumulation accumulation,
                                  Params *params);
void sharded_model_reduce_gradients(ShardedModel *model, int unit, Accumulation accumulation);
/* After this, STREAM_COMPUTE sees the step's gradient shards. */
void sharded_model_finish_gradients(ShardedModel *model);
