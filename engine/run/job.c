#include "engine/run/job.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/host/host.h"
#include "base/log.h"
#include "engine/plan/fit_suggestions.h"
#include "engine/plan/planner.h"
#include "engine/plan/valid_meshes.h"
#include "engine/train/trainer.h"
#include "models/config/config_json.h"
#include "models/fp8_summary.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/host_share.h"
#include "shard/cluster/signals.h"

static Status find_cuda(const Backend **backend) {
    TRY(backend_find("cuda", backend));
    return (*backend)->count(&(int){0});
}

Status job_choose_backend(const char *name, const Backend **backend, Path *why_cpu) {
    why_cpu->text[0] = '\0';
    if (name && strcmp(name, "cpu") == 0)
        return backend_find("cpu", backend);
    Status status = find_cuda(backend);
    if (status == OK)
        return OK;
    if (name)
        return error_context(ERROR_INPUT, "--device cuda");
    if (status != ERROR_INPUT)
        return error_context(ERROR_INPUT,
                             "the GPU's driver cannot be used (--device cpu does without it)");
    *why_cpu = path_format("%s", error_message());
    return error_context(backend_find("cpu", backend), "%s; and", why_cpu->text);
}

/* torchrun sets OMP_NUM_THREADS to 1 by itself, so that one value is not taken as the user's. */
static int default_threads(int64_t cores) {
    const char *variable = getenv("OMP_NUM_THREADS");
    long asked = variable ? strtol(variable, NULL, 10) : 0;
    return (int)min64(asked > (getenv("TORCHELASTIC_RUN_ID") ? 1 : 0) ? asked : max64(1, cores),
                      1024);
}

DeviceSettings device_settings_at(DeviceSettings settings, int local_rank, int64_t cores) {
    settings.local_rank = local_rank;
    if (settings.threads == AUTO)
        settings.threads = default_threads(cores);
    return settings;
}

/* 0 for the CPU. */
static int count_gpus(const Backend *backend) {
    int gpus = 0;
    return strcmp(backend->name, "cuda") == 0 && backend->count(&gpus) == OK ? gpus : 0;
}

/* In a process of its own, because one that has touched CUDA cannot fork ranks. */
static int count_gpus_apart(const char *backend_name) {
    signal(SIGCHLD, SIG_DFL);
    pid_t child = fork();
    if (child == 0) {
        const Backend *backend;
        Status status = job_choose_backend(backend_name, &backend, &(Path){""});
        _exit(status == OK ? (int)min64(count_gpus(backend), UINT8_MAX) : 0);
    }
    int status;
    bool ended = child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status);
    return ended ? WEXITSTATUS(status) : 0;
}

/* As torchrun reads it, except that without GPUs auto is one rank, whose threads take the cores. */
static Status read_nproc(const char *text, const char *backend_name, int *nproc) {
    char *end;
    long number = strtol(text, &end, 10);
    if (strcmp(text, "auto") == 0)
        *nproc = (int)max64(1, count_gpus_apart(backend_name));
    else if (strcmp(text, "gpu") == 0)
        *nproc = count_gpus_apart(backend_name);
    else if (strcmp(text, "cpu") == 0)
        *nproc = host_cores();
    else if (!*end && number >= 1 && number <= MAX_NPROC)
        *nproc = (int)number;
    else
        return fail(ERROR_INPUT,
                    "PET_NPROC_PER_NODE is '%s'; it must be auto, gpu, cpu or a whole number from "
                    "1 to %d",
                    text, MAX_NPROC);
    if (*nproc == 0)
        return fail(ERROR_INPUT, "PET_NPROC_PER_NODE is 'gpu', and this job has no GPU that it can "
                                 "use; give it a number, or see 'tessera doctor'");
    return OK;
}

static Status choose_nproc(const JobSettings *settings, const Launch *launch, int *nproc) {
    *nproc = settings->nproc;
    if (settings->nproc_is_saved && launch->nproc)
        TRY(read_nproc(launch->nproc, settings->backend, nproc));
    else if (settings->nproc_is_saved && launch->size > 1 && !launch->counts_hosts)
        *nproc = 1;
    if (*nproc > 1 && launch->shares_hosts)
        return fail(ERROR_INPUT,
                    "%s starts a host's ranks, and %s has already started several on a host; use "
                    "one or the other, or have it start one process a host",
                    settings->nproc_is_saved ? "PET_NPROC_PER_NODE" : "--nproc", launch->launcher);
    return OK;
}

/* Ranks that name it differently have different working directories. */
static Status agree_on_folder(Job *job, const char *folder) {
    int64_t typed = (int64_t)job->launch.mark.folder_as_typed, extremes[] = {typed, ~typed};
    TRY(agree_on_maximum(job->control, "the folder's name", extremes, COUNT_OF(extremes)));
    job->folder =
        extremes[0] == ~extremes[1] ? path_format("%s", folder) : launch_rooted_path(folder);
    return OK;
}

Status job_start(const JobSettings *settings, Job *job) {
    *job = (Job){.signal_hazard = launch_signal_hazard(),
                 .nproc_was_asked = !settings->nproc_is_saved};
    Launch *launch = &job->launch;
    int nproc;
    TRY(launch_from_environment(launch));
    TRY(choose_nproc(settings, launch, &nproc));
    if (nproc > 1)
        TRY(launch->size > 1 ? launch_host_ranks(nproc, launch)
                             : launch_local_ranks(nproc, launch));
    launch->mark = launch_mark(settings->command, settings->folder, settings->flags);
    TRY(control_open(launch, settings->device.timeout, &job->control));
    signals_hand_over(); /* to the control thread */
    job->self = control_membership(job->control);
    if (settings->nproc > 1 && nproc != settings->nproc)
        log_info("the launcher has decided the ranks, so --config's nproc %d is not used",
                 settings->nproc);
    if (settings->folder)
        TRY(agree_on_folder(job, settings->folder));
    int64_t cores;
    TRY(host_share(job->control, host_core_limits(), &cores));
    job->settings = device_settings_at(settings->device, job->self->local_rank, cores);
    TRY(job_choose_backend(settings->backend, &job->backend, &job->why_cpu));
    int gpus = count_gpus(job->backend);
    if (gpus > 0 && gpus < nproc)
        return fail(ERROR_INPUT,
                    "--nproc %d needs a GPU for each rank, and there %s %d; lower it, or use "
                    "--device cpu",
                    nproc, gpus == 1 ? "is" : "are", gpus);
    return OK;
}

Status job_warn_of_launch(Job *job) {
    if (job->signal_hazard)
        log_warning("%s", job->signal_hazard);
    int gpus = count_gpus(job->backend);
    int64_t most[] = {gpus - job->self->local_size, gpus};
    TRY(agree_on_maximum(job->control, "idle GPUs", most, COUNT_OF(most)));
    void (*say)(const char *, ...) = job->nproc_was_asked ? log_info : log_warning;
    if (most[0] > 0)
        say("%lld of a host's GPUs %s left idle; start a rank for each, as --nproc %lld does, or "
            "hide the others with CUDA_VISIBLE_DEVICES",
            (long long)most[0], most[0] == 1 ? "is" : "are", (long long)most[1]);
    return OK;
}

static Status measure_memory(Job *job) {
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    int64_t host_bytes;
    TRY(host_share(job->control, host_memory_limits(), &host_bytes));
    /* Negated, so that the maximum is the least. */
    int64_t values[2] = {-info.free_bytes, -host_bytes};
    TRY(agree_on_maximum(job->control, "memory", values, COUNT_OF(values)));
    bool is_cpu = strcmp(job->backend->name, "cpu") == 0;
    job->memory = is_cpu ? (Budget){NO_LIMIT, NO_LIMIT, -values[1]}
                         : (Budget){-values[0], -values[1], NO_LIMIT};
    return OK;
}

Status job_open_device(Job *job) {
    TRY(device_open(job->backend, &job->settings, &job->device));
    control_attach(job->control, job->device);
    return measure_memory(job);
}

Status job_conclude(Job *job, Status status) {
    if (status == OK && job->device)
        status = device_wait_all(job->device);
    return job->control ? control_conclude(job->control, status) : status;
}

void job_close(Job *job) {
    if (job->control)
        control_attach(job->control, NULL);
    device_close(job->device);
    signals_take_back();
    control_close(job->control);
}

Status job_check_ranks_agree(Job *job, json_t *settings, const ModelConfig *model,
                             uint64_t data_fingerprint) {
    json_t *all = json_pack("[o, o, o, s]", settings, model_config_to_json(model),
                            json_hex(data_fingerprint), job->backend->name);
    char *text = json_print(all);
    uint64_t mine = XXH3_64bits(text, strlen(text)), first = mine;
    free(text);
    json_decref(all);
    TRY(agree_broadcast(job->control, "the settings", &first, sizeof first));
    if (mine != first)
        return fail(ERROR_INPUT, "its flags, model, data or kind of device differ from rank 0's; "
                                 "give every rank the same");
    return agree_to_go_on(job->control, "the settings");
}

static Status choose_plan(const PlanRequest *request, const Strategy *preferred, Plan *plan) {
    PlanRequest first = *request;
    first.config.strategy = preferred ? *preferred : first.config.strategy;
    if (preferred && valid_meshes_check(&first.config) == OK)
        planner_choose(&first, plan);
    if (!plan->fits)
        planner_choose(request, plan);
    return plan->fits ? plan_check_backend(plan) : fit_suggestions_refuse(request, plan);
}

static PlanRequest request_of(const Job *job, const TrainerConfig *config, Budget limits) {
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    return (PlanRequest){.config = *config,
                         .node_ranks = job->self->local_size,
                         .budget = {min64(job->memory.device, limits.device),
                                    min64(job->memory.host, limits.host),
                                    min64(job->memory.total, limits.total)},
                         .hardware = hardware_for_choices(job->backend->name, info.name)};
}

static Status check_precision(const Job *job, const TrainerConfig *config) {
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    return config->fp8 && !info.has_fp8 ? hardware_refuse_fp8(info.name) : OK;
}

Status job_plan(Job *job, const TrainerConfig *config, Budget limits, const Strategy *preferred,
                TrainerConfig *planned) {
    PlanRequest request = request_of(job, config, limits);
    Plan plan = {0};
    TRY(check_precision(job, config));
    if (job->self->rank == 0)
        TRY(choose_plan(&request, preferred, &plan));
    *planned = *config;
    planned->strategy = plan.config.strategy;
    return agree_broadcast(job->control, "the layout", &planned->strategy,
                           sizeof planned->strategy);
}

void job_warn_of_idle_ranks(const Job *job, const TrainerConfig *config, Budget limits,
                            const TrainerConfig *planned) {
    if (job->self->rank > 0)
        return;
    PlanRequest request = request_of(job, config, limits);
    fit_suggestions_warn_of_idle_ranks(&request, planned);
}

void job_log_precision(const ShardedModel *model) {
    if (model->settings.fp8)
        log_info("precision: %s", fp8_summary(model->config, model->parallel.mesh).text);
    if (compression_is_any(&model->config->compression))
        log_info("compression: %s", compression_text(&model->config->compression).text);
}

void job_log_device(Job *job) {
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    log_info("device: %s (%s), attention: %s", job->backend->name, info.name, info.attention);
    if (job->why_cpu.text[0])
        log_info("on the CPU because %s", job->why_cpu.text);
}

Status job_log_free_memory(Job *job, int64_t step) {
    if (strcmp(job->backend->name, "cpu") == 0)
        return OK;
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    int64_t negated = -info.free_bytes; /* so that the maximum is the least */
    TRY(agree_on_maximum(job->control, "free memory", &negated, 1));
    log_info("memory: %s free on the %sGPU after step %lld", figure_bytes(-negated).text,
             job->self->size > 1 ? "fullest " : "", (long long)step);
    return OK;
}

Readers job_readers(const Job *job) {
    return (Readers){trainer_file_threads(&job->settings), job->control};
}
