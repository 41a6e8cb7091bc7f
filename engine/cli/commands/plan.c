/* What a job would take, from the code that lays out a real one. Needs no card, data or folder. */
#include <assert.h>

#include "base/log.h"
#include "engine/cli/commands/commands.h"
#include "engine/run/run.h"

enum { CARDS_PER_NODE = 8 };

typedef struct {
    Options options;
    PlanRequest request;
    Plan plan;
    json_t *meshes;
    json_t *recommended; /* one of `meshes`, or NULL */
} Report;

/* A size of device memory means a card, whether or not this host has one. */
static Status find_backend(const Options *options, const Backend **backend) {
    bool for_cards = options->device == DEVICE_CUDA ||
                     (options->device == AUTO && options->device_memory != AUTO);
    return for_cards ? backend_find("cuda", backend)
                     : choose_backend(options, backend, &(Path){""});
}

static json_t *mesh_to_json(const PlanRequest *request, const Plan *plan) {
    const Options *options = &plan->options;
    assert(options->shard > 0 && options->tensor_parallel > 0);
    return json_pack(
        "{s:I, s:I, s:I, s:b, s:I, s:I, s:s, s:I, s:I, s:{s:I, s:I, s:I}}", "replicate",
        (json_int_t)(request->blueprint.ranks / options->shard / options->tensor_parallel), "shard",
        (json_int_t)options->shard, "tensor", (json_int_t)options->tensor_parallel, "fits",
        plan->fits, "micro_batch", (json_int_t)options->micro_batch, "micro_batches",
        (json_int_t)plan->micro_batches, "recompute",
        option_choice("recompute", options->recompute).text, "device_bytes",
        (json_int_t)memory_use_total(&plan->use, MEMORY_DEVICE), "host_bytes",
        (json_int_t)memory_use_total(&plan->use, MEMORY_HOST), "bytes_sent", "shard",
        (json_int_t)plan->traffic.shard, "replicate", (json_int_t)plan->traffic.replicate, "tensor",
        (json_int_t)plan->traffic.tensor);
}

/* The recommendation is the least tensor parallelism at which the job fits and every rank has a
 * sequence to work on, within a node, with train's own choice of the shard group. */
static void list_meshes(Report *report) {
    Options options = report->options;
    PlanRequest request = report->request;
    request.blueprint.options = &options;
    int ranks = request.blueprint.ranks;
    bool settled = false;
    for (options.tensor_parallel = 1; options.tensor_parallel <= ranks; options.tensor_parallel++) {
        Plan usual, plan;
        options.shard = AUTO;
        if (planner_check(&request.blueprint) != OK)
            continue;
        planner_choose(&request, &usual);
        int64_t data_ranks = ranks / options.tensor_parallel;
        for (options.shard = 1; options.shard <= data_ranks; options.shard++) {
            if (data_ranks % options.shard != 0)
                continue;
            planner_choose(&request, &plan);
            json_t *mesh = mesh_to_json(&request, &plan);
            json_array_append_new(report->meshes, mesh);
            bool in_node = options.tensor_parallel <= request.node_ranks;
            if (!settled && usual.fits && options.shard == usual.options.shard &&
                (in_node || !report->recommended)) {
                report->recommended = mesh;
                settled = data_ranks <= options.global_batch;
            }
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
    const TrainerConfig *blueprint = &report->request.blueprint;
    json_t *json = mesh_to_json(&report->request, &report->plan);
    json_object_update_new(
        json,
        json_pack("{s:s, s:i, s:I, s:s, s:o, s:o, s:I, s:O, s:O?}", "device",
                  blueprint->backend->name, "ranks", blueprint->ranks, "parameters",
                  (json_int_t)tensor_table_parameters(blueprint->table), "save_mode",
                  option_choice("save-mode", report->plan.options.save_mode).text,
                  "device_bytes_by_purpose", purposes_to_json(&report->plan.use, MEMORY_DEVICE),
                  "host_bytes_by_purpose", purposes_to_json(&report->plan.use, MEMORY_HOST),
                  "checkpoint_bytes", (json_int_t)plan_checkpoint_bytes(blueprint), "meshes",
                  report->meshes, "recommended", report->recommended));
    command_print_json(json);
}

static long long number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static void print_meshes(const Report *report) {
    printf("\n%9s %5s %6s  %5s %-9s %11s  %11s %11s %11s\n", "replicate", "shard", "tensor",
           "micro", "recompute", "device", "shard sends", "replicate", "tensor");
    for (size_t i = 0; i < json_array_size(report->meshes); i++) {
        const json_t *mesh = json_array_get(report->meshes, i),
                     *sent = json_object_get(mesh, "bytes_sent");
        printf("%9lld %5lld %6lld  %5lld %-9s %11s  %11s %11s %11s%s\n", number(mesh, "replicate"),
               number(mesh, "shard"), number(mesh, "tensor"), number(mesh, "micro_batch"),
               json_string_value(json_object_get(mesh, "recompute")),
               figure_bytes(number(mesh, "device_bytes")).text,
               figure_bytes(number(sent, "shard")).text,
               figure_bytes(number(sent, "replicate")).text,
               figure_bytes(number(sent, "tensor")).text,
               mesh == report->recommended                   ? "  recommended"
               : json_is_true(json_object_get(mesh, "fits")) ? ""
                                                             : "  does not fit");
    }
}

static void print_text(const Report *report) {
    const TrainerConfig *blueprint = &report->request.blueprint;
    const Plan *plan = &report->plan;
    const Options *options = &plan->options;
    printf("%s: %s parameters, %lld sequences of %lld a step, on %d %s rank%s\n", options->model,
           figure_count((double)tensor_table_parameters(blueprint->table)).text,
           (long long)options->global_batch, (long long)options->seq_len, blueprint->ranks,
           blueprint->backend->name, blueprint->ranks == 1 ? "" : "s");
    printf("with these flags: --shard %lld --tensor-parallel %lld --micro-batch %lld --recompute "
           "%s --save-mode %s\n",
           (long long)options->shard, (long long)options->tensor_parallel,
           (long long)options->micro_batch, option_choice("recompute", options->recompute).text,
           option_choice("save-mode", options->save_mode).text);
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
           figure_bytes(plan->traffic.shard).text, figure_bytes(plan->traffic.replicate).text,
           figure_bytes(plan->traffic.tensor).text);
    printf("a checkpoint: %s before compression\n",
           figure_bytes(plan_checkpoint_bytes(blueprint)).text);
    print_meshes(report);
}

/* All but what needs the data or the run's checkpoints. */
static Status check_as_train_does(const ModelSource *source, const Options *given) {
    Options options = *given;
    Progress start = {.from_weights = source->kind != SOURCE_FRESH};
    TRY(settings_check(given));
    if (given->out) {
        TRY(run_folder_locate(given, &(RunFolder){0}));
        TRY(exporter_check_place(given));
    }
    return settings_resolve(
        &(SettingsBasis){given, &source->config, &source->table, &start, UNKNOWN_ROWS}, &options);
}

static Status make_request(const ModelSource *source, Report *report) {
    Options *options = &report->options;
    const Backend *backend;
    TRY(find_backend(options, &backend));
    if (options->seq_len == AUTO)
        options->seq_len = default_seq_len(&source->config);
    if (options->global_batch == AUTO)
        options->global_batch = DEFAULT_GLOBAL_BATCH;
    TRY(check_as_train_does(source, options));
    int ranks = (int)(options->ranks == AUTO ? options->nproc : options->ranks);
    int usual = strcmp(backend->name, "cpu") == 0 ? ranks : CARDS_PER_NODE;
    int node_ranks =
        (int)min64(ranks, options->ranks_per_node == AUTO ? usual : options->ranks_per_node);
    report->request =
        (PlanRequest){{options, &source->config, &source->table, backend,
                       device_settings(options, 0, node_ranks, false), ranks,
                       .document_mask = options->document_mask == true},
                      node_ranks,
                      budget_within_options((Budget){NO_LIMIT, NO_LIMIT, NO_LIMIT}, options)};
    return planner_check(&report->request.blueprint);
}

Status command_plan(const Options *options, int *exit_status) {
    (void)exit_status;
    Status status;
    ModelSource source;
    Report report = {.options = *options, .meshes = json_array()};
    TRY_OR_DONE(source_open(options->model, &options->model_set, &source));
    TRY_OR_DONE(make_request(&source, &report));
    settings_warn_of_idle_ranks(&report.options, report.request.blueprint.ranks);
    planner_choose(&report.request, &report.plan);
    TRY_OR_DONE(planner_check_backend(&report.request, &report.plan));
    list_meshes(&report);
    (options->json ? print_json : print_text)(&report);
    if (!report.plan.fits)
        status = planner_refuse(&report.request, &report.plan);
done:
    json_decref(report.meshes);
    source_close(&source);
    return status;
}
