/* What a job would take, from the code that lays out a real one. Needs no GPU, data or folder. */
#include <stdlib.h>

#include "engine/cli/commands/commands.h"
#include "engine/cli/config/conflicts.h"
#include "engine/cli/config/resolve_config.h"
#include "engine/cli/planning/plan_report.h"
#include "engine/cli/planning/train_command.h"
#include "engine/plan/fit_suggestions.h"
#include "engine/plan/planner.h"
#include "engine/plan/time/cpu_rates.h"
#include "engine/run/data/tokenizer_check.h"
#include "kernels/cuda_sizing/sizing.h"

/* A GPU's name or a size of device memory means a GPU, whether or not this host has one. */
static Status find_cluster(const Options *options, Cluster *cluster, PlanRequest *request) {
    if (options->gpu != AUTO && options->device == DEVICE_CPU)
        return fail(ERROR_INPUT, "--gpu plans for GPUs, so it cannot go with --device cpu");
    JobSettings job = job_settings(options);
    bool for_gpus = options->gpu != AUTO || options->device == DEVICE_CUDA ||
                    (options->device == AUTO && options->device_memory != AUTO);
    cluster->backend = &cuda_sizing_backend;
    if (!for_gpus)
        TRY(job_choose_backend(job.backend, &cluster->backend, &(Path){""}));
    request->hardware = options->gpu == AUTO
                            ? hardware_for_choices(cluster->backend->name, NULL)
                            : hardware_find(option_choice("gpu", options->gpu).text);
    if (options->precision == PRECISION_FP8 && !request->hardware->is_cpu &&
        request->hardware->matmul_fp8_flops == 0)
        return hardware_refuse_fp8(path_format("--gpu %s", request->hardware->name).text);
    cluster->ranks = (int)(options->ranks == AUTO ? options->nproc : options->ranks);
    int64_t usual = request->hardware->is_cpu ? cluster->ranks : request->hardware->host_ranks;
    if (options->ranks != AUTO && options->nproc > 1)
        usual = options->nproc;
    request->node_ranks = (int)min64(
        cluster->ranks, options->ranks_per_node == AUTO ? usual : options->ranks_per_node);
    cluster->device = device_settings_at(job.device, 0, host_cores() / request->node_ranks);
    return OK;
}

/* Where a GPU's memory has a limit, so has its host's. */
static Budget budget_of(const Options *options, const PlanRequest *request) {
    Budget budget = memory_limits(options);
    const Hardware *hardware = request->hardware;
    if (hardware->is_cpu)
        return budget;
    if (budget.device == NO_LIMIT && (options->gpu != AUTO || options->search))
        budget.device = hardware->device_bytes;
    if (budget.host == NO_LIMIT && budget.device != NO_LIMIT)
        budget.host = hardware->host_bytes / request->node_ranks;
    return budget;
}

/* The axes that default to 1 are open in a search, unless they were given. */
static Options open_to_search(const Options *given) {
    static const char *const axes[] = {"tensor-parallel", "context-parallel", "pipeline-parallel",
                                       "pipeline-chunks", "expert-parallel"};
    Options options = *given; /* it shares the texts */
    for (int i = 0; i < COUNT_OF(axes); i++) {
        const Option *option;
        if (option_origin(given, axes[i]) == FROM_DEFAULT &&
            option_find(COMMAND_PLAN, axes[i], &option) == OK)
            (void)option_set(option, "auto", &options);
    }
    return options;
}

static PlanRequest search_of(const Options *given, PlanRequest request) {
    Options open = open_to_search(given);
    request.config.strategy = strategy_settings(&open);
    request.chooses_offload =
        option_origin(given, "offload") == FROM_DEFAULT && plan_may_offload(&request);
    request.is_search = true;
    return request;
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

static Status check_tokenizers(const ModelSource *source, const CompanionSource *companion) {
    if (!companion->request.name)
        return OK;
    SavedTokenizer saved;
    Status status = source_tokenizer(source, &saved);
    if (status == OK)
        status = tokenizer_check_companion(&saved, &companion->source, companion->request.role);
    saved_tokenizer_free(&saved);
    return status;
}

static void choose(const PlanRequest *search, PlanReport *report) {
    if (!report->options->search) {
        planner_choose(report->request, &report->plan);
        report->table = mesh_table_around(report->request, &report->plan, search);
        return;
    }
    report->table = mesh_table_of_search(search);
    if (report->table.count == 0) {
        planner_nearest_miss(search, &report->plan);
        return;
    }
    report->plan = report->table.rows[0];
    report->command = train_command(report->options, search, &report->plan);
    train_command_warn_of_config(report->options);
}

/* Choices go by a nominal CPU, so that they repeat. The figures are for this one. */
static void estimate_for_this_cpu(PlanReport *report) {
    int node_ranks = report->request->node_ranks;
    Plan *plan = &report->plan;
    Hardware own;
    report->is_measured = cpu_rates_measure(&plan->config, node_ranks, &own) == OK;
    plan->time = step_time_estimate(&plan->config, node_ranks, &own);
    for (Plan *row = report->table.rows; row < report->table.rows + report->table.count; row++)
        row->time = step_time_estimate(&row->config, node_ranks, &own);
}

/* Steps of a ramp are taken to go at the full ones' rate. */
static double run_seconds(const RunConfig *config, const Plan *plan) {
    const TrainerConfig *trainer = &config->trainer;
    Phase phase = {.first_step = 1,
                   .seq_len = trainer_sample_tokens(trainer),
                   .global_batch = trainer->global_batch,
                   .batch_ramp = trainer->batch_ramp,
                   .length_ramp = trainer->length_ramp};
    return config->steps == AUTO
               ? 0
               : (double)phase_tokens(&phase, config->steps + 1) / plan->time.tokens_per_second;
}

static Status report_on(const Options *options, const RunConfig *config, PlanRequest request) {
    request.config = config->trainer;
    request.budget = budget_of(options, &request);
    PlanRequest search = search_of(options, request);
    PlanReport report = {.options = options, .request = options->search ? &search : &request};
    choose(&search, &report);
    Status status = plan_check_backend(&report.plan);
    if (status == OK) {
        fit_suggestions_warn_of_idle_ranks(report.request, &report.plan.config);
        if (request.hardware->is_cpu && report.plan.fits)
            estimate_for_this_cpu(&report);
        report.run_seconds = run_seconds(config, &report.plan);
        (options->json ? plan_report_print_json : plan_report_print_text)(&report);
    }
    if (status == OK && !report.plan.fits)
        status = fit_suggestions_refuse(report.request, &report.plan);
    mesh_table_free(&report.table);
    free(report.command);
    return status;
}

/* A plan looks no further into the data than for what a run's objective would be. */
static void find_objective(const ModelConfig *model, Options *options) {
    if (options->objective != AUTO || options->data.count == 0 || model_is_encoder(model))
        return;
    BlendSettings blend = blend_settings(options);
    PreparingSettings preparing = preparing_settings(options);
    if (objective_data_has_pairs(options->data.items[0], &preparing,
                                 blend_hints(&blend, model->vocabulary)))
        options->objective = OBJECTIVE_PREFERENCE;
}

Status command_plan(const Options *options, int *exit_status) {
    (void)exit_status;
    Status status;
    ModelSource source;
    CompanionSource companion = {0};
    Cluster cluster;
    RunConfig config = {0};
    PlanRequest request = {0};
    Options open = options->search ? open_to_search(options) : *options;
    ModelRequest model = model_request(options);
    TRY_OR_DONE(model_request_open(&model, model.name, model.adapter, NULL, &source));
    TRY_OR_DONE(find_cluster(options, &cluster, &request));
    TRY_OR_DONE(conflicts_refuse(options));
    TRY_OR_DONE(check_places(options, &source));
    find_objective(&source.config, &open);
    TRY_OR_DONE(resolve_config_without_data(&open, &cluster, &source, &companion, &config));
    TRY_OR_DONE(check_tokenizers(&source, &companion));
    status = report_on(options, &config, request);
done:
    run_config_free(&config);
    companion_source_close(&companion);
    source_close(&source);
    return status;
}
