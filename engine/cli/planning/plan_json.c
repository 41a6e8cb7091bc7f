#include "engine/cli/inspect/report.h"
#include "engine/cli/planning/plan_report.h"
#include "models/size.h"

static void set_integer(json_t *object, const char *key, int64_t value) {
    json_object_set_new(object, key, json_integer(value));
}

/* The first three keys are always there, and the others where they have ranks. */
static json_t *traffic_to_json(const Plan *plan) {
    const Strategy *strategy = &plan->config.strategy;
    const int64_t *bytes = plan->traffic.bytes;
    json_t *sent = json_object();
    set_integer(sent, "shard", bytes[AXIS_SHARD]);
    set_integer(sent, "replicate", bytes[AXIS_REPLICATE]);
    set_integer(sent, "tensor", bytes[AXIS_TENSOR]);
    if (strategy->context > 1)
        set_integer(sent, "context", bytes[AXIS_CONTEXT]);
    if (strategy->pipeline > 1)
        set_integer(sent, "pipeline", bytes[AXIS_PIPELINE]);
    if (strategy->expert > 1)
        set_integer(sent, "expert", bytes[TRAFFIC_EXPERTS]);
    return sent;
}

static json_t *mesh_to_json(const Plan *plan) {
    const Strategy *strategy = &plan->config.strategy;
    json_t *mesh = json_object();
    set_integer(mesh, "replicate", plan_replicas(plan));
    set_integer(mesh, "shard", strategy->shard);
    set_integer(mesh, "tensor", strategy->tensor);
    set_integer(mesh, "context", strategy->context);
    set_integer(mesh, "pipeline", strategy->pipeline);
    set_integer(mesh, "chunks", strategy->chunks);
    if (trainer_experts(&plan->config))
        set_integer(mesh, "expert", strategy->expert);
    json_object_update_new(
        mesh, json_pack("{s:b, s:I, s:I, s:s, s:s, s:b, s:i, s:I, s:I, s:o, s:f, s:f}", "fits",
                        plan->fits, "micro_batch", (json_int_t)strategy->micro_batch,
                        "micro_batches", (json_int_t)plan->micro_batches, "recompute",
                        recompute_name((Recompute)strategy->recompute), "offload",
                        strategy_offload_name(strategy), "reshard_after_forward",
                        strategy->reshard_after_forward != 0, "idle_ranks",
                        plan_idle_ranks(&plan->config), "device_bytes",
                        (json_int_t)memory_use_total(&plan->use, MEMORY_DEVICE), "host_bytes",
                        (json_int_t)memory_use_total(&plan->use, MEMORY_HOST), "bytes_sent",
                        traffic_to_json(plan), "step_seconds", plan->time.seconds,
                        "tokens_per_second", plan->time.tokens_per_second));
    return mesh;
}

static json_t *purposes_to_json(const MemoryUse *use, MemoryKind kind) {
    json_t *object = json_object();
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        set_integer(object, purpose_name(purpose), use->bytes[kind][purpose]);
    return object;
}

static json_t *estimate_to_json(const PlanReport *report) {
    const StepTime *time = &report->plan.time;
    return json_pack("{s:s, s:f, s:f, s:f, s:o?, s:o?}", "estimated_for",
                     report->request->hardware->name, "compute_seconds", time->compute,
                     "traffic_seconds", time->traffic, "bubble_seconds", time->bubble, "mfu",
                     time->mfu > 0 ? json_real(time->mfu) : NULL, "run_seconds",
                     report->run_seconds > 0 ? json_real(report->run_seconds) : NULL);
}

static json_t *table_to_json(const MeshTable *table) {
    json_t *meshes = json_array();
    for (int i = 0; i < table->count; i++)
        json_array_append_new(meshes, mesh_to_json(&table->rows[i]));
    json_t *best =
        table->recommended == NO_ROW ? NULL : json_array_get(meshes, (size_t)table->recommended);
    return json_pack("{s:o, s:O?}", "meshes", meshes, "recommended", best);
}

void plan_report_print_json(const PlanReport *report) {
    const Plan *plan = &report->plan;
    const TrainerConfig *config = &plan->config;
    json_t *json = mesh_to_json(plan);
    json_object_update_new(json, estimate_to_json(report));
    json_object_update_new(
        json,
        json_pack("{s:s, s:i, s:I, s:s, s:o, s:o, s:I}", "device", config->backend->name, "ranks",
                  config->ranks, "parameters", (json_int_t)tensor_table_parameters(config->table),
                  "save_mode", save_mode_name((SaveMode)config->strategy.save_mode),
                  "device_bytes_by_purpose", purposes_to_json(&plan->use, MEMORY_DEVICE),
                  "host_bytes_by_purpose", purposes_to_json(&plan->use, MEMORY_HOST),
                  "checkpoint_bytes", (json_int_t)plan_checkpoint_bytes(config)));
    json_object_update_new(json, table_to_json(&report->table));
    set_integer(json, "active_parameters", model_active_parameters(config->model, config->table));
    set_integer(json, "trained_parameters",
                param_groups_trained_elements(&config->param_groups, config->table));
    if (trainer_freezes_any(config))
        json_object_set_new(
            json, "frozen_weights",
            json_string(frozen_weights_name((FrozenWeights)config->strategy.frozen)));
    if (report->command)
        json_object_set_new(json, "command", json_text(report->command));
    report_print_json(json);
}
