#include "engine/plan/layout_flags.h"

#include "base/auto.h"

typedef enum {
    FLAG_PIPELINE,
    FLAG_CHUNKS,
    FLAG_SHARD,
    FLAG_CONTEXT,
    FLAG_TENSOR,
    FLAG_EXPERT,
    FLAG_MICRO_BATCH,
    FLAG_RECOMPUTE,
    FLAG_OFFLOAD,
    FLAG_RESHARD,
    FLAG_FROZEN,
    FLAG_SAVE_MODE,
    FLAG_COUNT,
} Flag;

static const char *const names[FLAG_COUNT] = {
    "pipeline-parallel", "pipeline-chunks",       "shard",          "context-parallel",
    "tensor-parallel",   "expert-parallel",       "micro-batch",    "recompute",
    "offload",           "reshard-after-forward", "frozen-weights", "save-mode"};

static int64_t value_of(const Strategy *strategy, Flag flag) {
    const int64_t values[FLAG_COUNT] = {[FLAG_PIPELINE] = strategy->pipeline,
                                        [FLAG_CHUNKS] = strategy->chunks,
                                        [FLAG_SHARD] = strategy->shard,
                                        [FLAG_CONTEXT] = strategy->context,
                                        [FLAG_TENSOR] = strategy->tensor,
                                        [FLAG_EXPERT] = strategy->expert,
                                        [FLAG_MICRO_BATCH] = strategy->micro_batch,
                                        [FLAG_RECOMPUTE] = strategy->recompute,
                                        [FLAG_OFFLOAD] = strategy->offload_activations +
                                                         2 * strategy->offload_optimizer,
                                        [FLAG_RESHARD] = strategy->reshard_after_forward,
                                        [FLAG_FROZEN] = strategy->frozen,
                                        [FLAG_SAVE_MODE] = strategy->save_mode};
    return values[flag];
}

/* NULL for a number. */
static const char *word_of(const Strategy *strategy, Flag flag) {
    switch (flag) {
    case FLAG_RECOMPUTE: return recompute_name((Recompute)strategy->recompute);
    case FLAG_OFFLOAD: return strategy_offload_name(strategy);
    case FLAG_RESHARD: return strategy->reshard_after_forward ? "on" : "off";
    case FLAG_FROZEN: return frozen_weights_name((FrozenWeights)strategy->frozen);
    case FLAG_SAVE_MODE: return save_mode_name((SaveMode)strategy->save_mode);
    default: return NULL;
    }
}

static void add_flag(const Strategy *strategy, Flag flag, Path *text) {
    const char *word = word_of(strategy, flag);
    *text =
        path_format("%s%s--%s %s", text->text, text->text[0] ? " " : "", names[flag],
                    word ? word : path_format("%lld", (long long)value_of(strategy, flag)).text);
}

static bool has_effect(const TrainerConfig *config, Flag flag) {
    switch (flag) {
    case FLAG_CHUNKS: return config->strategy.pipeline > 1;
    case FLAG_EXPERT: return trainer_experts(config) > 0;
    case FLAG_RESHARD: return trainer_shards(config);
    case FLAG_FROZEN: return trainer_shards(config) && trainer_freezes_any(config);
    default: return true;
    }
}

Path layout_flags_all(const TrainerConfig *config) {
    Path text = {""};
    for (Flag flag = 0; flag < FLAG_SAVE_MODE; flag++)
        if (has_effect(config, flag))
            add_flag(&config->strategy, flag, &text);
    return text;
}

Path layout_flags_changed(const Strategy *given, const TrainerConfig *config) {
    Path text = {""};
    for (Flag flag = 0; flag < FLAG_COUNT; flag++)
        if (value_of(given, flag) != AUTO &&
            value_of(given, flag) != value_of(&config->strategy, flag))
            add_flag(&config->strategy, flag, &text);
    return text;
}

bool layout_flags_include(const char *name) {
    for (Flag flag = 0; flag < FLAG_SAVE_MODE; flag++)
        if (strcmp(name, names[flag]) == 0)
            return true;
    return false;
}
