#include "engine/run/config.h"

#include "base/log.h"

void run_config_free(RunConfig *config) {
    param_groups_free(&config->trainer.param_groups);
    json_decref(config->settings);
    json_decref(config->shared_settings);
    *config = (RunConfig){0};
}

json_t *run_config_planned_settings(const RunConfig *config, const Strategy *strategy) {
    json_t *settings = json_deep_copy(config->settings);
    json_object_update_new(settings,
                           json_pack("{s:I, s:I, s:s, s:s}", "shard", (json_int_t)strategy->shard,
                                     "micro-batch", (json_int_t)strategy->micro_batch, "recompute",
                                     recompute_name((Recompute)strategy->recompute), "save-mode",
                                     save_mode_name((SaveMode)strategy->save_mode)));
    json_object_update_new(
        settings,
        json_pack("{s:I, s:I, s:I, s:I, s:I, s:s}", "tensor-parallel", (json_int_t)strategy->tensor,
                  "context-parallel", (json_int_t)strategy->context, "pipeline-parallel",
                  (json_int_t)strategy->pipeline, "pipeline-chunks", (json_int_t)strategy->chunks,
                  "expert-parallel", (json_int_t)strategy->expert, "reshard-after-forward",
                  strategy->reshard_after_forward ? "on" : "off"));
    return settings;
}

void run_config_warn_of_sizes(const RunConfig *config, int64_t rows) {
    long long steps = config->steps - config->lr.origin, batch = config->trainer.global_batch;
    if (steps < USEFUL_STEPS)
        log_warning("the run has only %lld step%s, and a model learns little in under %d; raise "
                    "--epochs or --steps, or lower --global-batch",
                    steps, steps == 1 ? "" : "s", USEFUL_STEPS);
    if (config->lr.lr == 0)
        log_warning("--lr is 0, so the run changes no weight");
    if (batch > rows)
        log_warning("a step of --global-batch %lld holds more than an epoch, which is %lld "
                    "sample%s, so it repeats them; lower --global-batch",
                    batch, (long long)rows, rows == 1 ? "" : "s");
}
