#include "engine/train/trainer.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "bucket/upload.h"
#include "checkpoint/hf/export.h"
#include "checkpoint/peft/merge.h"
#include "engine/train/batch_format.h"
#include "engine/train/pipeline_config.h"
#include "models/cut.h"
#include "shard/cluster/agreement.h"
#include "shard/parallel/mesh_check.h"

enum { MAX_FILE_THREADS = 8, PEERS_ON_A_HOST = 7, CHANNELS_TO_A_PEER = 32 };
/* In the list that an evaluation repeats, for each of the pipeline's ranks. */
enum { EVALUATION_MICRO_BATCHES = 16 };

_Static_assert((int)TIMELINE_STEPS > (int)RESULT_SLOTS + 1, "a step's times must last until read");
_Static_assert((int)RAMP_STAGES <= (int)MAX_OTHER_LENGTHS, "a length for each stage");

/* The logits of a chunk: on the CPU about a last-level cache, on a GPU enough tokens for the
 * weight-gradient matmul to be bound by arithmetic. The allowances are for what the program and
 * its libraries allocate by themselves: code, contexts, handles and communicators' buffers. NCCL
 * gives transfers up to 32 channels of 14 MiB to each peer on the host; other peers share buffers.
 * A group that links stages runs no collective, so its own allowance covers its one send and one
 * receive, which together take what a peer does. */
typedef struct {
    int64_t loss_bytes, host, host_per_thread, host_per_group, device, device_per_group,
        device_per_channel;
} Allowances;

static const Allowances cpu_allowances = {32 * MIB, 64 * MIB, 4 * MIB, 5 * MIB, 0, 0, 0};
static const Allowances cuda_allowances = {GIB, 2 * GIB, 0, 64 * MIB, GIB, 768 * MIB, 14 * MIB};

int trainer_file_threads(const DeviceSettings *device) {
    return (int)min64(device->threads, MAX_FILE_THREADS);
}

static const Allowances *allowances_of(const TrainerConfig *config) {
    return strcmp(config->backend->name, "cpu") == 0 ? &cpu_allowances : &cuda_allowances;
}

int64_t trainer_library_bytes(const TrainerConfig *config, const Mesh *mesh, MemoryKind kind) {
    const Allowances *allowed = allowances_of(config);
    int64_t groups = 0, channels = 0;
    for (Group group = 0; group < GROUP_COUNT; group++) {
        int size = mesh_group_size(mesh, group);
        groups += size > 1;
        int limit = mesh_group_channels(group);
        if (mesh_group_trades(group) || mesh_group_narrows(mesh, group))
            channels += min64(size - 1, PEERS_ON_A_HOST) * (limit ? limit : CHANNELS_TO_A_PEER);
    }
    const Optimizer *optimizer = param_groups_optimizer(&config->param_groups);
    if (optimizer && optimizer->trades)
        channels += min64(trainer_stage_ranks(config) - 1, PEERS_ON_A_HOST) * CHANNELS_TO_A_PEER;
    else if (config->dropping.from) /* in GROUP_WORLD too, among fewer ranks */
        channels += min64(kept_ranks(mesh) - 1, PEERS_ON_A_HOST) * CHANNELS_TO_A_PEER;
    if (kind == MEMORY_HOST)
        return allowed->host + config->device.threads * allowed->host_per_thread +
               groups * allowed->host_per_group;
    return allowed->device + groups * allowed->device_per_group +
           channels * allowed->device_per_channel;
}

static void allow_for_libraries(Trainer *trainer) {
    const TrainerConfig *config = &trainer->config;
    Arena *arena = &trainer->arena;
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        arena_allow(arena, kind, PURPOSE_LIBRARIES,
                    trainer_library_bytes(config, &trainer->mesh, kind));
    if (config->device.graphs && config->backend->has_graphs) {
        arena_allow(arena, MEMORY_HOST, PURPOSE_LIBRARIES, GRAPH_HOST_BYTES);
        arena_allow(arena, MEMORY_DEVICE, PURPOSE_LIBRARIES, GRAPH_DEVICE_BYTES);
    }
    /* An export reads a base model's checkpoint beside the run's own. */
    int64_t cursors =
        max64(trainer_file_threads(&config->device),
              config->exports && param_groups_need_base(&config->param_groups) ? 2 : 1);
    arena_allow(arena, MEMORY_HOST, PURPOSE_CHECKPOINT, cursors * cursor_bytes());
    if (config->exports)
        arena_allow(arena, MEMORY_HOST, PURPOSE_CHECKPOINT,
                    export_bytes() + merge_bytes(config->table));
    if (config->exports_to_bucket)
        arena_allow(arena, MEMORY_HOST, PURPOSE_CHECKPOINT,
                    upload_memory(export_max_bytes(config->table)));
}

/* Where the frozen weights fit whole, so does an adapter for the length of a step. */
static ParamGroupSpec group_spec(const TrainerConfig *config, const Mesh *mesh, int group) {
    const Optimizer *optimizer = config->param_groups.optimizers[group];
    bool whole = config->strategy.frozen == FROZEN_GATHERED;
    bool reshards = config->strategy.reshard_after_forward && !(whole && config->model->lora.rank);
    ParamGroupSpec spec = {
        .state = {.trainable = optimizer != NULL,
                  .dtype = param_group_dtype(&config->param_groups, group, config->dtype),
                  .storage = config->param_groups.storage[group],
                  .state_dtype = config->state_dtype,
                  .gradient_dtype = config->gradient_dtype,
                  .offload_optimizer = config->strategy.offload_optimizer,
                  .threads = trainer_file_threads(&config->device)},
        .sharding = config->param_groups.sorts[group] == SORT_EXPERTS ? expert_sharding(mesh)
                                                                      : DATA_PARALLEL_SHARDING,
        .gather.reshard = reshards};
    spec.sharding.stays_gathered =
        (whole && !optimizer) || param_group_has_buffers(&config->param_groups, group);
    if (optimizer)
        memcpy(spec.state.optimizer_slots, optimizer->slots, sizeof optimizer->slots);
    return spec;
}

static ModelSettings model_settings(const TrainerConfig *config, const Mesh *mesh,
                                    const Stages *stages, int passes) {
    const Strategy *strategy = &config->strategy;
    BatchFormat format = trainer_batch_format(config);
    ModelSettings settings = {.dtype = config->dtype,
                              .fp8 = config->fp8,
                              .group_count = config->param_groups.count,
                              .group_of = config->param_groups.group_of,
                              .rows = batch_rows(&format),
                              .seq_len = batch_longest_row(&format, config->seq_len),
                              .stages = *stages,
                              .passes = passes,
                              .backward = !config->forward_only,
                              .document_mask = config->document_mask,
                              .evaluation_mask = config->evaluation_mask,
                              .no_dropout = config->objective->no_dropout,
                              .weighs_scores = config->objective->weighs_scores,
                              .recompute = (Recompute)strategy->recompute,
                              .offload_horizon =
                                  strategy->offload_activations ? strategy->offload_horizon : 0,
                              .logit_bytes = allowances_of(config)->loss_bytes};
    for (int i = 0; i < settings.group_count; i++)
        settings.groups[i] = group_spec(config, mesh, i);
    if (format.documents)
        settings.examples = (ExampleSizes){.documents = format.samples * format.documents,
                                           .longest = config->seq_len,
                                           .usual = trainer_usual_length(config),
                                           .granule = batch_granule(&format, settings.seq_len)};
    if (config->dropping.from && !config->forward_only)
        settings.dropping = (DroppingSizes){config->dropping.from, trainer_kept_granule(config)};
    for (int stage = 0; stage < RAMP_STAGES && config->length_ramp.length > 0; stage++)
        settings.other_lengths[stage] = ramp_length(config->length_ramp, config->seq_len, stage);
    return settings;
}

static void lay_out_results(Trainer *trainer) {
    Arena *arena = &trainer->arena;
    if (trainer->config.evaluates) {
        trainer->score = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, sizeof(StepTotals));
        trainer->score_result = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, sizeof(StepTotals));
    }
    trainer->results =
        arena_take(arena, MEMORY_HOST, PURPOSE_DATA, RESULT_SLOTS * sizeof(StepState));
    for (int i = 0; i <= RESULT_SLOTS; i++)
        trainer->step_ended[i] = arena_event(arena, true);
}

MeshShape trainer_mesh_shape(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    return (MeshShape){
        .size = {[AXIS_TENSOR] = (int)strategy->tensor,
                 [AXIS_CONTEXT] = (int)strategy->context,
                 [AXIS_PIPELINE] = (int)strategy->pipeline,
                 [AXIS_SHARD] = (int)strategy->shard,
                 [AXIS_REPLICATE] = trainer_data_ranks(config) / (int)strategy->shard},
        .kv_replicas = model_kv_replicas(config->model, (int)strategy->tensor),
        .experts = trainer_experts(config) ? (int)strategy->expert : 0,
        .tied = param_groups_train_tied(&config->param_groups, config->table),
        .narrows = config->reduce_dtype == DTYPE_BF16};
}

/* What the lists of actions hold at once. They never run together. */
typedef struct {
    int passes, micro_batches, messages;
} Slots;

/* A micro-batch is loaded at its first action, which may be a receive. A plan makes no list. */
static Actions take_order(const Trainer *trainer, const Pipeline *pipeline, Slots *slots) {
    int rank = trainer->mesh.place[AXIS_PIPELINE];
    ActionNeeds needs = actions_needs(pipeline, rank);
    slots->passes = (int)max64(slots->passes, needs.passes);
    slots->micro_batches =
        (int)max64(slots->micro_batches, needs.window + needs.inputs[DIRECTION_FORWARD]);
    slots->messages = (int)max64(slots->messages, actions_buffers(&needs));
    return trainer->arena.device ? actions_list(pipeline, rank) : (Actions){0};
}

static Slots take_orders(Trainer *trainer, const Stages *stages) {
    const TrainerConfig *config = &trainer->config;
    Slots slots = {0};
    if (!config->forward_only) {
        int64_t micro_batches = trainer_micro_batches(trainer, config->global_batch);
        Pipeline training = trainer_pipeline(config, stages, micro_batches);
        trainer->actions = take_order(trainer, &training, &slots);
    }
    if (config->forward_only || config->evaluates) {
        Pipeline round = pipeline_forward_only(stages->ranks, stages->chunks,
                                               (int64_t)EVALUATION_MICRO_BATCHES * stages->ranks);
        trainer->evaluation = take_order(trainer, &round, &slots);
    }
    /* A pass then meets few slots of fields, and each pair is a CUDA graph of its own. */
    slots.micro_batches = (int)round_up(slots.micro_batches, slots.passes);
    return slots;
}

int64_t trainer_message_bytes(const Trainer *trainer, int stage, bool backward, int64_t seq_len) {
    const ShardedModel *model = &trainer->model;
    if (!backward && trainer->companion.model)
        return companion_message(&trainer->companion, stage, seq_len).end;
    return cut_bytes(model, model->settings.stages.first_unit[stage], backward, seq_len);
}

/* No message that goes back over a cut is larger than the one that came forward. */
static int64_t largest_message(const Trainer *trainer) {
    const ModelSettings *settings = &trainer->model.settings;
    const Stages *stages = &settings->stages;
    int64_t bytes = 0;
    for (int chunk = 0; chunk < stages->chunks; chunk++) {
        int own = stages_index(stages, trainer->mesh.place[AXIS_PIPELINE], chunk);
        for (int stage = own > 0 ? own : 1; stage <= own + 1 && stage < stages_count(stages);
             stage++)
            bytes = max64(bytes, trainer_message_bytes(trainer, stage, false, settings->seq_len));
    }
    return bytes;
}

/* NULL unless the companion has weights of its own. */
static const ShardedModel *lay_out_guest(Trainer *trainer) {
    if (trainer->config.companion.kind != COMPANION_SEPARATE)
        return NULL;
    TrainerConfig own = companion_config(&trainer->config);
    Stages stages = trainer_stages(&own);
    ModelSettings settings = model_settings(&own, &trainer->mesh, &stages, 1);
    return companion_lay_out_separate(&trainer->companion, &own, settings, &trainer->mesh,
                                      &trainer->arena);
}

static void lay_out_model(Trainer *trainer) {
    const TrainerConfig *config = &trainer->config;
    Arena *arena = &trainer->arena;
    ShardedModel *model = &trainer->model;
    Stages stages = trainer_stages(config);
    Slots slots = take_orders(trainer, &stages);
    ModelSettings settings = model_settings(config, &trainer->mesh, &stages, slots.passes);
    settings.guest = lay_out_guest(trainer);
    sharded_model_lay_out(model, config->model, &trainer->mesh, &settings, &config->device, arena);
    companion_lay_out(&trainer->companion, config->companion.kind, model, arena);
    if (config->objective->workspace_bytes)
        trainer->objective_workspace =
            arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS,
                       config->objective->workspace_bytes(config->strategy.micro_batch,
                                                          sharded_model_tokens(model)));
    trainer->in_flight = NEW(HeadInput, slots.passes);
    feed_lay_out(&trainer->feed, trainer_batch_format(config), model, slots.micro_batches, arena);
    stage_link_lay_out(&trainer->link, &trainer->mesh, slots.messages, largest_message(trainer),
                       arena);
}

void trainer_lay_out(Trainer *trainer, const TrainerConfig *config, int rank, Device *device) {
    const Strategy *strategy = &config->strategy;
    *trainer = (Trainer){.config = *config,
                         .arena = {.backend = config->backend, .device = device},
                         .mesh = mesh_at(trainer_mesh_shape(config), rank)};
    Arena *arena = &trainer->arena;
    ShardedModel *model = &trainer->model;
    lay_out_model(trainer);
    lay_out_results(trainer);
    if (strategy->save_mode != SAVE_OFF)
        saver_lay_out(&trainer->saver, model->groups, model->group_count,
                      strategy->save_mode == SAVE_ASYNC, arena);
    if (strategy->save_mode != SAVE_OFF && config->saves_to_bucket)
        arena_allow(arena, MEMORY_HOST, PURPOSE_CHECKPOINT,
                    upload_memory(trainer->saver.output.max_bytes));
    if (!config->forward_only) {
        timeline_lay_out(&trainer->timeline, config->profiles, arena);
        balance_lay_out(&trainer->balance, &trainer->feed, RESULT_SLOTS, arena);
        statistics_lay_out(&trainer->statistics, config->statistics, RESULT_SLOTS, arena);
        updater_lay_out(&trainer->updater, &config->update, &config->param_groups, model,
                        &trainer->statistics, arena);
    }
    allow_for_libraries(trainer);
}

/* Only rank 0's warnings are shown, and one slow rank slows them all. */
static Status warn_of_other_ranks_fallback(Device *device, Control *control) {
    DeviceInfo info;
    device->backend->describe(device, &info);
    Failure first;
    TRY(agree_on_outcome(control, "the attention kernel",
                         info.attention_fell_back ? fail(ERROR_DEVICE, "%s", info.attention) : OK,
                         &first));
    if (first.status != OK && !info.attention_fell_back)
        log_warning("attention falls back to a kernel about 30 times slower than cuDNN's on %s",
                    first.message);
    return OK;
}

Status trainer_prepare(Trainer *trainer, Control *control, int64_t step) {
    Device *device = trainer->arena.device;
    const Strategy *strategy = &trainer->config.strategy;
    trainer->control = control;
    trainer->token_flops = param_groups_flops(&trainer->config.param_groups, trainer->config.model,
                                              trainer->config.table);
    trainer->inner_flops = param_groups_inner_flops(&trainer->config.param_groups,
                                                    trainer->config.model, trainer->config.table);
    const CompanionConfig *companion = &trainer->config.companion;
    if (companion->kind)
        trainer->companion_flops =
            param_groups_flops(&companion->param_groups, companion->model, companion->table);
    control_name_stages(control, (int)strategy->pipeline, (int)strategy->chunks);
    TRY(sharded_model_prepare(&trainer->model));
    if (device->backend->self_check)
        TRY(device->backend->self_check(device));
    control_mark(control, step, "connecting");
    TRY(warn_of_other_ranks_fallback(device, control));
    TRY(mesh_connect(&trainer->mesh, control, device));
    companion_connect(&trainer->companion, &trainer->mesh);
    TRY(mesh_check(&trainer->mesh));
    return mesh_register(&trainer->mesh, control, &trainer->arena);
}

void trainer_free(Trainer *trainer) {
    timeline_free(&trainer->timeline);
    balance_free(&trainer->balance);
    saver_free(&trainer->saver);
    updater_free(&trainer->updater);
    mesh_disconnect(&trainer->mesh);
    free(trainer->in_flight);
    free(trainer->actions.items);
    free(trainer->evaluation.items);
    stage_link_free(&trainer->link);
    companion_free(&trainer->companion);
    sharded_model_free(&trainer->model);
    arena_free(&trainer->arena);
    *trainer = (Trainer){0};
}

LoaderSettings trainer_loader_settings(const Trainer *trainer, const Phase *phase,
                                       int64_t first_step, int64_t last_step) {
    return (LoaderSettings){.phase = phase,
                            .first_step = first_step,
                            .last_step = last_step,
                            .format = trainer->feed.format,
                            .dropping = trainer->config.dropping,
                            .rank = mesh_data_rank(&trainer->mesh),
                            .ranks = mesh_data_ranks(&trainer->mesh),
                            .timeout = trainer->config.device.timeout,
                            .counts =
                                trainer->config.documents || balance_is_trained(&trainer->balance)};
}

int64_t trainer_micro_batches(const Trainer *trainer, int64_t samples) {
    return trainer_micro_batches_of(&trainer->config, samples);
}

int64_t trainer_kept_tokens(const Trainer *trainer, int64_t step, StepSize size) {
    const TrainerConfig *config = &trainer->config;
    return min64(drop_schedule_kept(config->dropping, config->seq_len, step), size.seq_len);
}

Event *trainer_step_end(const Trainer *trainer, int64_t step) {
    return trainer->step_ended[step % (RESULT_SLOTS + 1)];
}

StepState *trainer_result(const Trainer *trainer, int64_t step) {
    return &trainer->results[step % RESULT_SLOTS];
}
