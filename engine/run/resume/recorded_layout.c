#include "engine/run/resume/recorded_layout.h"

#include "base/auto.h"
#include "shard/parallel/stages.h"

static void set_above_one(json_t *layout, const char *key, int64_t size) {
    if (size > 1)
        json_object_set_new(layout, key, json_integer(size));
}

json_t *recorded_layout_of(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    json_t *layout = json_pack("{s:i, s:I, s:I, s:I}", "ranks", config->ranks, "replicate",
                               (json_int_t)(trainer_data_ranks(config) / strategy->shard), "shard",
                               (json_int_t)strategy->shard, "tensor", (json_int_t)strategy->tensor);
    set_above_one(layout, "context", strategy->context);
    set_above_one(layout, "pipeline", strategy->pipeline);
    set_above_one(layout, "chunks", strategy->chunks);
    set_above_one(layout, "expert", strategy->expert);
    return layout;
}

static long long size_of(const json_t *layout, const char *key) {
    return max64(json_integer_value(json_object_get(layout, key)), 1);
}

Path recorded_layout_axes(const json_t *layout) {
    long long pipeline = size_of(layout, "pipeline"), context = size_of(layout, "context");
    return path_format("%s%lld replicate x %lld shard x %s%lld tensor",
                       pipeline > 1 ? path_format("%lld pipeline x ", pipeline).text : "",
                       size_of(layout, "replicate"), size_of(layout, "shard"),
                       context > 1 ? path_format("%lld context x ", context).text : "",
                       size_of(layout, "tensor"));
}

static bool adopt(const json_t *layout, const char *key, int64_t most, int64_t *size) {
    if (*size == AUTO)
        *size = size_of(layout, key);
    return *size == size_of(layout, key) && *size <= most;
}

bool recorded_layout_adopt(const json_t *layout, int ranks, Strategy *strategy) {
    Strategy same = *strategy;
    if (size_of(layout, "ranks") != ranks || !adopt(layout, "tensor", ranks, &same.tensor) ||
        !adopt(layout, "context", ranks / same.tensor, &same.context) ||
        !adopt(layout, "pipeline", ranks / same.tensor / same.context, &same.pipeline) ||
        !adopt(layout, "chunks", MAX_STAGES, &same.chunks) ||
        !adopt(layout, "expert", ranks, &same.expert))
        return false;
    *strategy = same;
    return true;
}
