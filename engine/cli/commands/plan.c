/* What a job would take, from the code that lays out a real one. Needs no GPU, data or folder. */
#include <assert.h>

#include "base/escape.h"
#include "base/log.h"
#include "engine/cli/commands/commands.h"
#include "engine/cli/config/conflicts.h"
#include "engine/cli/config/resolve_config.h"
#include "engine/cli/inspect/report.h"
#include "engine/plan/fit_suggestions.h"
#include "kernels/cuda_sizing/sizing.h"
#include "models/size.h"

enum { GPUS_PER_NODE = 8 };

typedef struct {
    const Options *options;
    const PlanRequest *request;
    Plan plan;
    json_t *meshes;
    json_t *recommended; /* one of `meshes`, or NULL */
} Report;

static json_t *mesh_to_json(const Plan *plan) {
    const Strategy *strategy = &plan->config.strategy;
    const int64_t *sent = plan->traffic.bytes;
    assert(strategy->shard > 0);
    json_t *mesh =
        json_pack("{s:I, s:I, s:I, s:b, s:I, s:I, s:s, s:I, s:I, s:{s:I, s:I, s:I}}", "replicate",
                  (json_int_t)(trainer_data_ranks(&plan->config) / strategy->shard), "shard",
                  (json_int_t)strategy->shard, "tensor", (json_int_t)strategy->tensor, "fits",
                  plan->fits, "micro_batch", (json_int_t)strategy->micro_batch, "micro_batches",
                  (json_int_t)plan->micro_batches, "recompute",
                  recompute_name((Recompute)strategy->recompute), "device_bytes",
                  (json_int_t)memory_use_total(&plan->use, MEMORY_DEVICE), "host_bytes",
                  (json_int_t)memory_use_total(&plan->use, MEMORY_HOST), "bytes_sent", "shard",
                  (json_int_t)sent[AXIS_SHARD], "replicate", (json_int_t)sent[AXIS_REPLICATE],
                  "tensor", (json_int_t)sent[AXIS_TENSOR]);
    if (tensor_table_experts(plan->config.table))
        json_object_set_new(mesh, "expert", json_integer(strategy->expert));
    if (strategy->expert > 1)
        json_object_set_new(json_object_get(mesh, "bytes_sent"), "expert",
                            json_integer(sent[TRAFFIC_EXPERTS]));
    return mesh;
}

static int64_t bytes_sent(const Plan *plan) {
    int64_t bytes = 0;
    for (int kind = 0; kind < TRAFFIC_KINDS; kind++)
        bytes += plan->traffic.bytes[kind];
    return bytes;
}

/* Lists the meshes with the request's tensor and expert ranks. Gives the one with train's own
 * choice of the shard group, and what it sends, or NULL if that does not fit. */
static json_t *list_shard_groups(Report *report, PlanRequest request, int64_t *sent) {
    Strategy *strategy = &request.config.strategy;
    strategy->shard = AUTO;
    if (valid_meshes_check(&request.config) != OK)
        return NULL;
    Plan usual, plan;
    json_t *chosen = NULL;
    planner_choose(&request, &usual);
    *sent = bytes_sent(&usual);
    int data_ranks = trainer_data_ranks(&request.config);
    for (strategy->shard = 1; strategy->shard <= data_ranks; strategy->shard++) {
        if (data_ranks % strategy->shard != 0 || valid_meshes_check(&request.config) != OK)
            continue;
        planner_choose(&request, &plan);
        json_t *mesh = mesh_to_json(&plan);
        json_array_append_new(report->meshes, mesh);
        if (usual.fits && strategy->shard == usual.config.strategy.shard)
            chosen = mesh;
    }
    return chosen;
}

/* The same for every expert group. Gives the one that sends least, within a node if any fits. */
static json_t *list_expert_groups(Report *report, PlanRequest request) {
    Strategy *strategy = &request.config.strategy;
    int most = planner_most_expert_ranks(&request.config, request.config.ranks);
    json_t *best = NULL;
    int64_t least = 0, sent = 0;
    for (strategy->expert = 1; strategy->expert <= most; strategy->expert++) {
        json_t *mesh = list_shard_groups(report, request, &sent);
        if (mesh && (!best || (strategy->expert <= request.node_ranks && sent < least))) {
            best = mesh;
            least = sent;
        }
    }
    return best;
}

/* The recommendation is the least tensor parallelism at which the job fits and every rank has a
 * sequence to work on, within a node. */
static void list_meshes(Report *report) {
    PlanRequest request = *report->request;
    Strategy *strategy = &request.config.strategy;
    bool settled = false;
    for (strategy->tensor = 1; strategy->tensor <= request.config.ranks; strategy->tensor++) {
        json_t *mesh = list_expert_groups(report, request);
        if (mesh && !settled && (strategy->tensor <= request.node_ranks || !report->recommended)) {
            report->recommended = mesh;
            settled = trainer_data_ranks(&request.config) <= request.config.global_batch;
        }
    }
}

static json_t *purposes_to_json(const MemoryUse *use, MemoryKind kind) {
    json_t *object = json_object();
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        json_object_set_new(object, purpose_name(purpose), json_integer(use->bytes[kind][purpose]));
    return object;
}

static void print_json(const Report *report) {
    const TrainerConfig *config = &report->plan.config;
    json_t *json = mesh_to_json(&report->plan);
    json_object_update_new(
        json,
        json_pack("{s:s, s:i, s:I, s:s, s:o, s:o, s:I, s:O, s:O?}", "device", config->backend->name,
                  "ranks", config->ranks, "parameters",
                  (json_int_t)tensor_table_parameters(config->table), "save_mode",
                  save_mode_name((SaveMode)config->strategy.save_mode), "device_bytes_by_purpose",
                  purposes_to_json(&report->plan.use, MEMORY_DEVICE), "host_bytes_by_purpose",
                  purposes_to_json(&report->plan.use, MEMORY_HOST), "checkpoint_bytes",
                  (json_int_t)plan_checkpoint_bytes(config), "meshes", report->meshes,
                  "recommended", report->recommended));
    json_object_set_new(json, "active_parameters",
                        json_integer(model_active_parameters(config->model, config->table)));
    json_object_set_new(
        json, "trained_parameters",
        json_integer(param_groups_trained_elements(&config->param_groups, config->table)));
    if (param_groups_freeze_any(&config->param_groups))
        json_object_set_new(
            json, "frozen_weights",
            json_string(frozen_weights_name((FrozenWeights)config->strategy.frozen)));
    report_print_json(json);
}

static void print_meshes(const Report *report) {
    bool experts = tensor_table_experts(report->plan.config.table) > 0;
    printf("\n%9s %5s %6s%s  %5s %-9s %11s  %11s %11s %11s%s\n", "replicate", "shard", "tensor",
           experts ? " expert" : "", "micro", "recompute", "device", "shard sends", "replicate",
           "tensor", experts ? "      expert" : "");
    for (size_t i = 0; i < json_array_size(report->meshes); i++) {
        const json_t *mesh = json_array_get(report->meshes, i),
                     *sent = json_object_get(mesh, "bytes_sent");
        printf("%9lld %5lld %6lld", report_number(mesh, "replicate"), report_number(mesh, "shard"),
               report_number(mesh, "tensor"));
        if (experts)
            printf(" %6lld", report_number(mesh, "expert"));
        printf("  %5lld %-9s %11s  %11s %11s %11s", report_number(mesh, "micro_batch"),
               json_string_value(json_object_get(mesh, "recompute")),
               figure_bytes(report_number(mesh, "device_bytes")).text,
               figure_bytes(report_number(sent, "shard")).text,
               figure_bytes(report_number(sent, "replicate")).text,
               figure_bytes(report_number(sent, "tensor")).text);
        if (experts)
            printf(" %11s", figure_bytes(report_number(sent, "expert")).text);
        printf("%s\n", mesh == report->recommended                   ? "  recommended"
                       : json_is_true(json_object_get(mesh, "fits")) ? ""
                                                                     : "  does not fit");
    }
}

static void print_text(const Report *report) {
    const TrainerConfig *config = &report->plan.config;
    const Plan *plan = &report->plan;
    const Options *options = report->options;
    const Strategy *strategy = &config->strategy;
    print_line("%s: %s, %lld sequences of %lld a step, on %d %s rank%s", options->model,
               model_size_text(config->model, config->table).text, (long long)config->global_batch,
               (long long)config->seq_len, config->ranks, config->backend->name,
               config->ranks == 1 ? "" : "s");
    bool freezes = param_groups_freeze_any(&config->param_groups);
    if (freezes)
        print_line("it trains %s",
                   param_groups_summary(&config->param_groups, config->model, config->table).text);
    printf("with these flags: --shard %lld --tensor-parallel %lld --micro-batch %lld --recompute "
           "%s --save-mode %s",
           (long long)strategy->shard, (long long)strategy->tensor,
           (long long)strategy->micro_batch, recompute_name((Recompute)strategy->recompute),
           save_mode_name((SaveMode)strategy->save_mode));
    if (tensor_table_experts(config->table))
        printf(" --expert-parallel %lld", (long long)strategy->expert);
    if (freezes && trainer_shards(config))
        printf(" --frozen-weights %s", frozen_weights_name((FrozenWeights)strategy->frozen));
    printf("\n");
    if (options->device_memory == AUTO)
        printf("no --device-memory was given, so memory is taken to be unlimited\n");
    printf("\n%-14s %11s %11s\n", "memory a rank", "device", "host");
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        printf("%-14s %11s %11s\n", purpose_name(purpose),
               figure_bytes(plan->use.bytes[MEMORY_DEVICE][purpose]).text,
               figure_bytes(plan->use.bytes[MEMORY_HOST][purpose]).text);
    printf("%-14s %11s %11s\n", "total",
           figure_bytes(memory_use_total(&plan->use, MEMORY_DEVICE)).text,
           figure_bytes(memory_use_total(&plan->use, MEMORY_HOST)).text);
    printf("\nsent by a rank in a step: %s on the shard axis, %s on replicate, %s on tensor\n",
           figure_bytes(plan->traffic.bytes[AXIS_SHARD]).text,
           figure_bytes(plan->traffic.bytes[AXIS_REPLICATE]).text,
           figure_bytes(plan->traffic.bytes[AXIS_TENSOR]).text);
    if (strategy->expert > 1)
        printf("and among the experts' ranks, if routing is balanced: %s\n",
               figure_bytes(plan->traffic.bytes[TRAFFIC_EXPERTS]).text);
    printf("a checkpoint: %s before compression\n",
           figure_bytes(plan_checkpoint_bytes(config)).text);
    print_meshes(report);
}

/* A size of device memory means a GPU, whether or not this host has one. */
static Status find_cluster(const Options *options, Cluster *cluster, int *node_ranks) {
    JobSettings job = job_settings(options);
    bool for_gpus = options->device == DEVICE_CUDA ||
                    (options->device == AUTO && options->device_memory != AUTO);
    cluster->backend = &cuda_sizing_backend;
    if (!for_gpus)
        TRY(job_choose_backend(job.backend, &cluster->backend, &(Path){""}));
    cluster->ranks = (int)(options->ranks == AUTO ? options->nproc : options->ranks);
    int usual = strcmp(cluster->backend->name, "cpu") == 0 ? cluster->ranks : GPUS_PER_NODE;
    *node_ranks = (int)min64(cluster->ranks,
                             options->ranks_per_node == AUTO ? usual : options->ranks_per_node);
    cluster->device = device_settings_at(job.device, 0, host_cores() / *node_ranks);
    return OK;
}

/* A plan needs no keys, so it leaves buckets to the run. */
static Status check_places(const Options *options, const ModelSource *source) {
    if (!options->out || options_save_to_bucket(options) ||
        (options->export_to && path_is_url(options->export_to)))
        return OK;
    RunFolder folder;
    TRY(run_folder_locate(options->out, options->checkpoint_dir, true, &folder));
    StartSettings settings = start_settings(options);
    Status status = export_places_check(&settings.export, folder.checkpoints.text, INT64_MAX,
                                        source, &settings.data);
    start_settings_free(&settings);
    return status;
}

Status command_plan(const Options *options, int *exit_status) {
    (void)exit_status;
    Status status;
    ModelSource source;
    Cluster cluster;
    RunConfig config = {0};
    PlanRequest request;
    Report report = {.options = options, .request = &request, .meshes = json_array()};
    TRY_OR_DONE(
        source_open_adapted(options->model, options->adapter, &options->model_set, &source));
    TRY_OR_DONE(find_cluster(options, &cluster, &request.node_ranks));
    TRY_OR_DONE(conflicts_refuse(options));
    TRY_OR_DONE(check_places(options, &source));
    TRY_OR_DONE(resolve_config_without_data(options, &cluster, &source, &config));
    run_config_warn_of_idle_ranks(&config);

    request.config = config.trainer;
    request.budget = config.memory_limits;
    planner_choose(&request, &report.plan);
    TRY_OR_DONE(planner_check_backend(&report.plan));
    list_meshes(&report);
    (options->json ? print_json : print_text)(&report);
    if (!report.plan.fits)
        status = fit_suggestions_refuse(&request, &report.plan);
done:
    json_decref(report.meshes);
    run_config_free(&config);
    source_close(&source);
    return status;
}
