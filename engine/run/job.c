#include "engine/run/job.h"

#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/host.h"
#include "base/log.h"
#include "engine/plan/fit_suggestions.h"
#include "engine/train/trainer.h"
#include "models/config/config_json.h"
#include "shard/cluster/agreement.h"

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
static int default_threads(int local_size, bool cores_are_own) {
    const char *variable = getenv("OMP_NUM_THREADS");
    long asked = variable ? strtol(variable, NULL, 10) : 0;
    if (asked > (getenv("TORCHELASTIC_RUN_ID") ? 1 : 0))
        return (int)min64(asked, 1024);
    int64_t shared = (cores_are_own ? sysconf(_SC_NPROCESSORS_ONLN) : host_cores()) / local_size;
    return (int)max64(1, min64(host_cores(), shared));
}

DeviceSettings device_settings_at(DeviceSettings settings, int local_rank, int local_size,
                                  bool cores_are_own) {
    settings.local_rank = local_rank;
    if (settings.threads == AUTO)
        settings.threads = default_threads(local_size, cores_are_own);
    return settings;
}

Status job_start(const JobSettings *settings, Job *job) {
    *job = (Job){0};
    TRY(launch_from_environment(&job->launch));
    if (settings->nproc > 1 && job->launch.size > 1 && !settings->nproc_is_saved)
        return fail(ERROR_INPUT,
                    "--nproc starts its own ranks, and %s has started %d; use one or the other",
                    job->launch.launcher, job->launch.size);
    bool forks = settings->nproc > 1 && job->launch.size == 1;
    if (forks)
        TRY(launch_local_ranks(settings->nproc, &job->launch));
    TRY(control_open(&job->launch, settings->device.timeout, &job->control));
    job->self = control_membership(job->control);
    job->settings = device_settings_at(settings->device, job->self->local_rank,
                                       job->self->local_size, job->launch.cores_are_own);
    TRY(job_choose_backend(settings->backend, &job->backend, &job->why_cpu));
    int gpus = 0;
    if (forks && strcmp(job->backend->name, "cuda") == 0 && job->backend->count(&gpus) == OK &&
        gpus < settings->nproc)
        return fail(ERROR_INPUT,
                    "--nproc %d needs a GPU for each rank, and there %s %d; lower it, or use "
                    "--device cpu",
                    settings->nproc, gpus == 1 ? "is" : "are", gpus);
    return OK;
}

static Status measure_memory(Job *job) {
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    int64_t installed, available;
    host_memory(&installed, &available);
    /* Negated, so that the maximum is the least. */
    int64_t values[2] = {-info.free_bytes, -available / job->self->local_size};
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
    if (preferred && planner_check(&first.config) == OK)
        planner_choose(&first, plan);
    if (!plan->fits)
        planner_choose(request, plan);
    return plan->fits ? planner_check_backend(plan) : fit_suggestions_refuse(request, plan);
}

Status job_plan(Job *job, const TrainerConfig *config, Budget limits, const Strategy *preferred,
                TrainerConfig *planned) {
    PlanRequest request = {.config = *config,
                           .node_ranks = job->self->local_size,
                           .budget = {min64(job->memory.device, limits.device),
                                      min64(job->memory.host, limits.host),
                                      min64(job->memory.total, limits.total)}};
    Plan plan = {0};
    if (job->self->rank == 0)
        TRY(choose_plan(&request, preferred, &plan));
    *planned = *config;
    planned->strategy = plan.config.strategy;
    return agree_broadcast(job->control, "the layout", &planned->strategy,
                           sizeof planned->strategy);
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
