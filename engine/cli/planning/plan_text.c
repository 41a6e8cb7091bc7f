#include "base/escape.h"
#include "base/log.h"
#include "engine/cli/planning/mesh_columns.h"
#include "engine/cli/planning/plan_report.h"
#include "engine/cli/planning/train_command.h"
#include "engine/plan/layout_flags.h"
#include "engine/train/pipeline_config.h"
#include "engine/train/trainer.h"
#include "models/fp8_summary.h"
#include "models/size.h"

static void print_job(const PlanReport *report) {
    const TrainerConfig *config = &report->plan.config;
    static const char *const samples[] = {"sequences of", "examples of up to", "pairs of up to"};
    print_line("%s: %s, %lld %s %lld a step, on %d %s rank%s", report->options->model,
               model_size_text(config->model, config->table).text, (long long)config->global_batch,
               samples[config->documents], (long long)config->seq_len, config->ranks,
               config->backend->name, config->ranks == 1 ? "" : "s");
    if (param_groups_freeze_any(&config->param_groups))
        print_line("it trains %s",
                   param_groups_summary(&config->param_groups, config->model, config->table).text);
    const CompanionConfig *companion = &config->companion;
    if (companion->kind)
        print_line("its %s %s", companion->role,
                   companion->kind == COMPANION_UNADAPTED
                       ? "is the model without its adapter"
                       : path_format("has %s, frozen",
                                     model_size_text(companion->model, companion->table).text)
                             .text);
    Mesh mesh = mesh_at(trainer_mesh_shape(config), 0);
    if (config->fp8)
        print_line("%s", fp8_summary(config->model, &mesh).text);
}

/* The usual five are always named, and the others where they are in use. */
static void print_flags(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    printf("with these flags: --shard %lld --tensor-parallel %lld --micro-batch %lld --recompute "
           "%s --save-mode %s",
           (long long)strategy->shard, (long long)strategy->tensor,
           (long long)strategy->micro_batch, recompute_name((Recompute)strategy->recompute),
           save_mode_name((SaveMode)strategy->save_mode));
    if (trainer_experts(config))
        printf(" --expert-parallel %lld", (long long)strategy->expert);
    if (trainer_freezes_any(config) && trainer_shards(config))
        printf(" --frozen-weights %s", frozen_weights_name((FrozenWeights)strategy->frozen));
    Strategy plain = *strategy;
    plain.context = plain.pipeline = plain.chunks = 1;
    plain.offload_activations = plain.offload_optimizer = false;
    if (trainer_shards(config))
        plain.reshard_after_forward = strategy->pipeline == 1 || !strategy->reshard_after_forward;
    Path more = layout_flags_changed(&plain, config);
    printf("%s%s\n", more.text[0] ? " " : "", more.text);
    if (strategy->pipeline > 1)
        printf("stages: %s\n", trainer_stages_text(config).text);
}

static void print_limits(const PlanReport *report) {
    const PlanRequest *request = report->request;
    const Budget *budget = &request->budget;
    if (budget->device == NO_LIMIT)
        printf("no --device-memory was given, so memory is taken to be unlimited\n");
    else if (report->options->device_memory == AUTO)
        printf("a GPU is taken to have %s free; --device-memory gives another size\n",
               figure_bytes(budget->device).text);
    if (budget->host != NO_LIMIT && report->options->host_memory == AUTO)
        printf(
            "a host is taken to have %s, or %s a rank; --host-memory gives a rank another size\n",
            figure_bytes(request->hardware->host_bytes).text, figure_bytes(budget->host).text);
}

static void print_memory(const Plan *plan) {
    printf("\n%-14s %11s %11s\n", "memory a rank", "device", "host");
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        printf("%-14s %11s %11s\n", purpose_name(purpose),
               figure_bytes(plan->use.bytes[MEMORY_DEVICE][purpose]).text,
               figure_bytes(plan->use.bytes[MEMORY_HOST][purpose]).text);
    printf("%-14s %11s %11s%s\n", "total",
           figure_bytes(memory_use_total(&plan->use, MEMORY_DEVICE)).text,
           figure_bytes(memory_use_total(&plan->use, MEMORY_HOST)).text,
           plan->config.strategy.pipeline > 1 ? "  on the pipeline's fullest rank" : "");
}

static void print_traffic(const Plan *plan) {
    const Strategy *strategy = &plan->config.strategy;
    const int64_t *sent = plan->traffic.bytes;
    printf("\nsent by a rank in a step: %s on the shard axis, %s on replicate, %s on tensor",
           figure_bytes(sent[AXIS_SHARD]).text, figure_bytes(sent[AXIS_REPLICATE]).text,
           figure_bytes(sent[AXIS_TENSOR]).text);
    if (strategy->context > 1)
        printf(", %s on context", figure_bytes(sent[AXIS_CONTEXT]).text);
    if (strategy->pipeline > 1)
        printf(", %s on the pipeline from its first rank", figure_bytes(sent[AXIS_PIPELINE]).text);
    printf("\n");
    if (strategy->expert > 1)
        printf("and among the experts' ranks, if routing is balanced: %s\n",
               figure_bytes(sent[TRAFFIC_EXPERTS]).text);
    printf("a checkpoint: %s before compression\n",
           figure_bytes(plan_checkpoint_bytes(&plan->config)).text);
}

static Path hardware_text(const PlanReport *report) {
    const Hardware *hardware = report->request->hardware;
    if (hardware->is_cpu)
        return path_format("%s", report->is_measured ? "this machine's CPU" : "a nominal CPU");
    return path_format("--gpu %s, %d to a host", hardware->name, report->request->node_ranks);
}

static void print_part(const char *name, double seconds, const StepTime *time) {
    printf("%-16s %9s %4.0f%%\n", name, figure_step(seconds).text, 100 * seconds / time->seconds);
}

static void print_estimate(const PlanReport *report) {
    const StepTime *time = &report->plan.time;
    printf("\nan estimate, not a measurement, for %s\n", hardware_text(report).text);
    print_part("compute", time->compute, time);
    print_part("exposed traffic", time->traffic, time);
    print_part("bubble", time->bubble, time);
    printf("%-16s %9s  %s tokens/s", "a step", figure_step(time->seconds).text,
           figure_count(time->tokens_per_second).text);
    if (report->plan.config.ranks > 1)
        printf(", %s a rank",
               figure_count(time->tokens_per_second / report->plan.config.ranks).text);
    if (time->mfu > 0)
        printf(", MFU %.1f%%", 100 * time->mfu);
    printf("\n");
    if (report->run_seconds > 0)
        printf("%-16s %9s  without evaluation and saving\n", "the run",
               figure_seconds(report->run_seconds).text);
}

static void print_command(const PlanReport *report) {
    const Options *options = report->options;
    int ranks = report->plan.config.ranks, nproc = train_command_nproc(report->request);
    printf("\nto train with the best");
    if (nproc == 0)
        printf(", have a launcher start this %d times", ranks);
    else if (ranks > nproc)
        printf(", have a launcher start this once on each of %d hosts", ranks / nproc);
    bool lacks_data = options->data.count == 0;
    if (lacks_data || !options->out)
        printf(", with your %s%s%s", lacks_data ? "--data" : "",
               lacks_data && !options->out ? " and " : "", options->out ? "" : "--out");
    printf(":\n%s\n", report->command);
}

static void explain_order(const MeshTable *table) {
    for (int row = 1; row < table->count; row++)
        if (table->rows[row].time.seconds < table->rows[0].time.seconds) {
            printf("near-ties go to the layout that is simpler, offloads less or has more memory "
                   "to spare\n");
            return;
        }
}

void plan_report_print_text(const PlanReport *report) {
    print_job(report);
    print_flags(&report->plan.config);
    print_limits(report);
    print_memory(&report->plan);
    print_traffic(&report->plan);
    print_estimate(report);
    mesh_columns_print(&report->table);
    if (report->command) {
        explain_order(&report->table);
        print_command(report);
    } else if (!report->options->search && report->plan.config.ranks > 1) {
        printf("\n--search ranks pipelines, context parallelism and offloading too\n");
    }
}
