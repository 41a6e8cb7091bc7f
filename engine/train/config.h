/* All that decides a trainer's buffers and its arithmetic. */
#pragma once

#include "data/sampling/drop_schedule.h"
#include "engine/train/objectives/objective.h"
#include "engine/train/pipeline/actions.h"
#include "engine/train/update.h"

typedef enum { PRECISION_FP32, PRECISION_BF16, PRECISION_FP8, PRECISION_FP16 } Precision;

/* Of the weights and the activations. FP8 is only for the operands of some matmuls. */
static inline DType precision_dtype(Precision precision) {
    return precision == PRECISION_FP32   ? DTYPE_F32
           : precision == PRECISION_FP16 ? DTYPE_F16
                                         : DTYPE_BF16;
}

typedef enum { SAVE_ASYNC, SAVE_SYNC, SAVE_OFF } SaveMode;

static inline const char *save_mode_name(SaveMode mode) {
    return mode == SAVE_ASYNC ? "async" : mode == SAVE_SYNC ? "sync" : "off";
}

/* Whether each rank of a shard group holds all of the frozen weights, or its shard of them. */
typedef enum { FROZEN_GATHERED, FROZEN_SHARDED } FrozenWeights;

static inline const char *frozen_weights_name(FrozenWeights frozen) {
    return frozen == FROZEN_GATHERED ? "gathered" : "sharded";
}

/* How the work is spread over ranks and memory, which never changes the mathematics. All but the
 * offloading may be AUTO until there is a plan. */
typedef struct {
    int64_t shard, micro_batch;
    int64_t recompute; /* Recompute */
    int64_t save_mode; /* SaveMode */
    int64_t frozen;    /* FrozenWeights */
    int64_t tensor, context, expert;
    int64_t pipeline, chunks;      /* its ranks, and the stages that each of them has */
    int64_t reshard_after_forward; /* true or false */
    bool offload_activations, offload_optimizer;
    int offload_horizon;
} Strategy;

static inline const char *strategy_offload_name(const Strategy *strategy) {
    if (strategy->offload_activations)
        return strategy->offload_optimizer ? "all" : "activations";
    return strategy->offload_optimizer ? "optimizer" : "none";
}

typedef enum {
    COMPANION_NONE,
    COMPANION_SEPARATE,  /* it has weights of its own */
    COMPANION_UNADAPTED, /* it is the model that trains, without its LoRA */
} CompanionKind;

/* Of the frozen model that companion.h runs. The last three are there for either kind. */
typedef struct {
    CompanionKind kind;
    const char *role; /* "teacher" or "reference" */
    bool evaluates;   /* evaluations run it too */
    const ModelConfig *model;
    const TensorTable *table;
    ParamGrouping param_groups; /* all frozen */
} CompanionConfig;

/* What it points to outlives the trainer. */
typedef struct {
    const ModelConfig *model;
    const TensorTable *table;
    const Backend *backend;
    DeviceSettings device;
    int ranks;
    Strategy strategy;

    int64_t seq_len, global_batch;
    /* Where the samples are examples: the documents in each, of up to seq_len tokens, and the
     * length that those have on average, or 0 if it is not known. */
    int documents;
    double mean_length;
    Ramp batch_ramp, length_ramp;
    DropSchedule dropping;
    bool document_mask;   /* the micro-batches say where their documents start and end */
    bool evaluation_mask; /* those of some evaluation set do, whether or not training's do */

    DType dtype, gradient_dtype, state_dtype;
    bool fp8;             /* with a dtype of bf16: the blocks' linear layers multiply in FP8 */
    int64_t reduce_dtype; /* a DType that gradients are sent in, or AUTO for their own */
    uint64_t seed;
    const Objective *objective;
    ObjectiveSettings loss;
    ParamGrouping param_groups;
    UpdateSettings update;
    CompanionConfig companion;

    bool forward_only; /* for evaluation alone: no backward pass, update or telemetry */
    bool evaluates, exports, profiles;
    bool saves_to_bucket, exports_to_bucket;
    int64_t statistics; /* STATISTICS_ bits */
} TrainerConfig;

/* Of a trainer that would take the companion alone forward, on the same ranks. */
static inline TrainerConfig companion_config(const TrainerConfig *config) {
    TrainerConfig own = *config;
    own.model = config->companion.model;
    own.table = config->companion.table;
    own.param_groups = config->companion.param_groups;
    own.companion = (CompanionConfig){0};
    own.forward_only = true;
    own.strategy.recompute = RECOMPUTE_NONE;
    own.strategy.offload_activations = own.strategy.offload_optimizer = false;
    return own;
}

/* Of a layer of the model or, if that has none, of its companion. */
static inline int64_t trainer_experts(const TrainerConfig *config) {
    int64_t own = tensor_table_experts(config->table);
    return own || !config->companion.kind ? own : tensor_table_experts(config->companion.table);
}

/* Whether the strategy's `frozen` has anything to act on. */
static inline bool trainer_freezes_any(const TrainerConfig *config) {
    return param_groups_freeze_any(&config->param_groups) || config->companion.kind;
}

/* Whether any parameter group is sharded. The experts' are so over tensor ranks too. */
static inline bool trainer_shards(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    return strategy->shard * strategy->context > 1 ||
           (trainer_experts(config) && strategy->tensor > strategy->expert);
}

static inline int trainer_data_ranks(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    return config->ranks / (int)(strategy->tensor * strategy->context * strategy->pipeline);
}

static inline int trainer_stage_ranks(const TrainerConfig *config) {
    return config->ranks / (int)config->strategy.pipeline;
}

/* Of a row, or of an example's document on average. */
static inline int64_t trainer_usual_length(const TrainerConfig *config) {
    return config->mean_length > 0 ? min64((int64_t)ceil(config->mean_length), config->seq_len)
                                   : config->seq_len;
}

/* The tokens of a sample on average, and at most. */
static inline int64_t trainer_sample_tokens(const TrainerConfig *config) {
    return max64(config->documents, 1) * trainer_usual_length(config);
}

static inline int64_t trainer_most_sample_tokens(const TrainerConfig *config) {
    return max64(config->documents, 1) * config->seq_len;
}

/* Of a step of that many samples. */
static inline int64_t trainer_micro_batches_of(const TrainerConfig *config, int64_t samples) {
    return divide_up(samples, config->strategy.micro_batch * trainer_data_ranks(config));
}
