#include "engine/run/headroom.h"

#include <omp.h>

#include "base/host/address_space.h"
#include "base/log.h"
#include "shard/cluster/agreement.h"

/* Two loaders, the saver, the exporter, and the heartbeats of two locks. */
enum { OWN_THREADS = 6 };
/* Its parts in flight, and one that looks a name up for each. */
enum { UPLOAD_THREADS = 8 };
/* Of the manifest's JSON, which a save holds several times over. */
enum { MANIFEST_ENTRY_BYTES = 16 << 10 };

/* An axis that is left to the plan may yet get ranks. */
static int64_t communication_threads(const TrainerConfig *config) {
    bool pipelined = config->strategy.pipeline != 1;
    int groups = GROUP_COUNT - (trainer_experts(config) ? 0 : EXPERT_GROUPS) -
                 (config->strategy.context == 1) - (pipelined ? 0 : PIPELINE_GROUPS);
    int streams = (pipelined ? STREAM_REPLICATE : STREAM_FORWARD) + (config->ranks > 1);
    return streams - 1 + (config->ranks > 1 ? groups : 0);
}

static int64_t plain_threads(const Run *run) {
    const RunConfig *config = run->config;
    int uploads = path_is_url(run->start->folder.checkpoints.text) +
                  (config->export.target && path_is_url(config->export.target));
    return OWN_THREADS + communication_threads(&config->trainer) + uploads * UPLOAD_THREADS;
}

/* A team's spare threads end unawaited when it shrinks or its owner ends, so those of the next may
 * be mapped beside them. The exporter's team rounds frozen weights to NF4, on every core. */
static int64_t openmp_threads(const Run *run) {
    const TrainerConfig *config = &run->config->trainer;
    int64_t threads = 2 * (config->device.threads - 1 + trainer_file_threads(&config->device) - 1);
    if (run->config->export.every && param_groups_freeze_any(&config->param_groups))
        threads += max64(omp_get_num_procs(), config->device.threads) - 1;
    return threads;
}

static int64_t open_data_bytes(const RunData *data) {
    int64_t bytes = blend_open_bytes(&data->training);
    for (int i = 0; i < data->evaluation.count; i++)
        bytes += blend_open_bytes(&data->evaluation.items[i].blend);
    return bytes;
}

/* An export reads the tokenizer and the list of frames from the checkpoint. Growing and sorting the
 * list takes three times its size. */
static int64_t bookkeeping_bytes(const Run *run) {
    const TrainerConfig *config = &run->config->trainer;
    int64_t tensors = config->table->count, ranks = config->ranks;
    int64_t bytes = (tensors + ranks) * MANIFEST_ENTRY_BYTES;
    if (!config->exports)
        return bytes;
    NamedFile file;
    for (int cursor = 0; tokenizer_files_next(&run->start->tokenizer.files, &cursor, &file);)
        bytes += file.bytes;
    int64_t frames = tensor_table_parameters(config->table) / FRAME_ELEMENTS + tensors * ranks;
    return bytes + 3 * frames * MAX_STATE_SLOTS * (int64_t)sizeof(Frame);
}

/* The most of any stage. */
static int64_t alignment_bytes(const TrainerConfig *planned) {
    int64_t bytes = 0;
    for (int rank = 0; rank < planned->ranks; rank += trainer_stage_ranks(planned)) {
        Trainer trainer;
        trainer_lay_out(&trainer, planned, rank, NULL);
        bytes = max64(bytes, trainer.arena.alignment_bytes);
        trainer_free(&trainer);
    }
    return bytes;
}

static int64_t bytes_beside_plan(const Run *run, AddressLimit limit) {
    return limit.used + plain_threads(run) * address_space_thread_bytes() +
           openmp_threads(run) * address_space_openmp_thread_bytes() +
           open_data_bytes(&run->start->data) + bookkeeping_bytes(run);
}

static Status plan_within(const Run *run, int64_t room, const Strategy *preferred,
                          TrainerConfig *planned) {
    Budget limits = run->config->memory_limits;
    bool is_cpu = strcmp(run->job->backend->name, "cpu") == 0;
    int64_t *limit = is_cpu ? &limits.total : &limits.host;
    *limit = min64(*limit, max64(room, 0));
    return job_plan(run->job, &run->config->trainer, limits, preferred, planned);
}

Status headroom_plan(const Run *run, const Strategy *preferred, TrainerConfig *planned) {
    AddressLimit limit = address_space_limit();
    /* Negated, so that the maximum is the least. */
    int64_t worst[] = {-limit.bytes, bytes_beside_plan(run, limit)};
    TRY(agree_on_maximum(run->job->control, "the limits on memory", worst, COUNT_OF(worst)));
    int64_t allowed = -worst[0], beside = worst[1];
    TRY(plan_within(run, NO_LIMIT, preferred, planned));
    if (allowed == INT64_MAX)
        return OK;
    /* How many buffers are aligned shows only in a plan, and a smaller one has no more. */
    Status status = plan_within(run, allowed - beside, preferred, planned);
    if (status == OK) {
        beside += alignment_bytes(planned);
        status = plan_within(run, allowed - beside, preferred, planned);
    }
    if (status != ERROR_INPUT)
        return status;
    return error_context(
        status,
        "%s allows %s, and the program, its threads' stacks and its open files "
        "take %s before the run itself; raise the limit, or lower --threads. Within "
        "what is left",
        limit.bytes == allowed ? limit.name : "another rank's ulimit", figure_bytes(allowed).text,
        figure_bytes(beside).text);
}
