#include "engine/run/job.h"

#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/log.h"
#include "shard/cluster/agreement.h"

static Status find_cuda(const Backend **backend) {
    TRY(backend_find("cuda", backend));
    return (*backend)->count(&(int){0});
}

Status choose_backend(const Options *options, const Backend **backend, Path *why_cpu) {
    why_cpu->text[0] = '\0';
    if (options->device == DEVICE_CPU)
        return backend_find("cpu", backend);
    Status status = find_cuda(backend);
    if (status == OK)
        return OK;
    if (options->device == DEVICE_CUDA)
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

DeviceSettings device_settings(const Options *options, int local_rank, int local_size,
                               bool cores_are_own) {
    return (DeviceSettings){.local_rank = local_rank,
                            .threads = options->threads == AUTO
                                           ? default_threads(local_size, cores_are_own)
                                           : (int)options->threads,
                            .timeout = options->timeout,
                            .attention = (AttentionChoice)(options->attention + 1),
                            .deterministic = options->deterministic,
                            .graphs = options->cuda_graphs};
}

Status job_start(const Options *options, Job *job) {
    *job = (Job){0};
    TRY(launch_from_environment(&job->launch));
    /* A saved configuration may carry --nproc to a launcher, which then decides. */
    if (options->nproc > 1 && job->launch.size > 1 && option_origin(options, "nproc") == FROM_FLAG)
        return fail(ERROR_INPUT,
                    "--nproc starts its own ranks, and %s has started %d; use one or the other",
                    job->launch.launcher, job->launch.size);
    bool forks = options->nproc > 1 && job->launch.size == 1;
    if (forks)
        TRY(launch_local_ranks((int)options->nproc, &job->launch));
    TRY(control_open(&job->launch, options->timeout, &job->control));
    job->self = control_membership(job->control);
    job->settings = device_settings(options, job->self->local_rank, job->self->local_size,
                                    job->launch.cores_are_own);
    TRY(choose_backend(options, &job->backend, &job->why_cpu));
    int cards = 0;
    if (forks && strcmp(job->backend->name, "cuda") == 0 && job->backend->count(&cards) == OK &&
        cards < options->nproc)
        return fail(ERROR_INPUT,
                    "--nproc %lld needs a card for each rank, and there %s %d; lower it, or use "
                    "--device cpu",
                    (long long)options->nproc, cards == 1 ? "is" : "are", cards);
    return OK;
}

Status job_open_device(Job *job) {
    TRY(device_open(job->backend, &job->settings, &job->device));
    control_attach(job->control, job->device);
    return OK;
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

Status job_budget(Job *job, Budget *budget) {
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    int64_t installed, available;
    host_memory(&installed, &available);
    /* Negated, so that the maximum is the least. */
    int64_t values[2] = {-info.free_bytes, -available / job->self->local_size};
    TRY(agree_on_maximum(job->control, "memory", values, COUNT_OF(values)));
    bool is_cpu = strcmp(job->backend->name, "cpu") == 0;
    *budget = is_cpu ? (Budget){NO_LIMIT, NO_LIMIT, -values[1]}
                     : (Budget){-values[0], -values[1], NO_LIMIT};
    return OK;
}

Status job_check_ranks_agree(Job *job, const TrainerConfig *blueprint, uint64_t data_fingerprint) {
    Options shared = *blueprint->options;
    shared.model = shared.out = shared.tokenizer = NULL;
    shared.data = (Names){0};
    shared.threads = shared.device = shared.device_memory = shared.host_memory = shared.nproc =
        AUTO;
    json_t *all = json_pack("[o, o, o, s, I]", options_to_json(&shared),
                            model_config_to_json(blueprint->config), json_hex(data_fingerprint),
                            job->backend->name, (json_int_t)shared.stop_after);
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

Status job_share_layout(Job *job, const Plan *plan, Options *options) {
    int64_t chosen[] = {plan->options.shard, plan->options.micro_batch, plan->options.recompute,
                        plan->options.save_mode};
    TRY(agree_broadcast(job->control, "the layout", chosen, sizeof chosen));
    options->shard = chosen[0];
    options->micro_batch = chosen[1];
    options->recompute = chosen[2];
    options->save_mode = chosen[3];
    return OK;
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
