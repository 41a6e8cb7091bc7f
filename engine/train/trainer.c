/* A trainer's buffers and its traffic. */
#include "engine/train/trainer.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hf/export.h"
#include "data/sampling/blend.h"
#include "models/units/tensors.h"
#include "shard/cluster/agreement.h"
#include "shard/parallel/mesh_check.h"

enum { MAX_FILE_THREADS = 8 };

/* The logits of a chunk: on the CPU about a last-level cache, on a GPU enough tokens for the
 * weight-gradient product to be bound by arithmetic. The allowances are for what the program and
 * its libraries allocate by themselves: code, contexts, handles and communicators' buffers. */
typedef struct {
    int64_t loss_bytes, host, host_per_thread, host_per_group, device, device_per_group;
} Habits;

static const Habits cpu_habits = {32 * MIB, 64 * MIB, 4 * MIB, 5 * MIB, 0, 0};
static const Habits cuda_habits = {GIB, 2 * GIB, 0, 64 * MIB, GIB, 768 * MIB};

int trainer_file_threads(const DeviceSettings *device) {
    return (int)min64(device->threads, MAX_FILE_THREADS);
}

static void allow_for_libraries(Trainer *trainer, const TrainerConfig *blueprint,
                                const Habits *habits) {
    int groups = 0;
    for (Group group = 0; group < GROUP_COUNT; group++)
        groups += mesh_group_size(&trainer->mesh, group) > 1;
    Arena *arena = &trainer->arena;
    arena_allow(arena, MEMORY_HOST, PURPOSE_LIBRARIES,
                habits->host + blueprint->device.threads * habits->host_per_thread +
                    groups * habits->host_per_group);
    arena_allow(arena, MEMORY_DEVICE, PURPOSE_LIBRARIES,
                habits->device + groups * habits->device_per_group);
    if (blueprint->device.graphs && blueprint->backend->has_graphs) {
        arena_allow(arena, MEMORY_HOST, PURPOSE_LIBRARIES, GRAPH_HOST_BYTES);
        arena_allow(arena, MEMORY_DEVICE, PURPOSE_LIBRARIES, GRAPH_DEVICE_BYTES);
    }
    arena_allow(arena, MEMORY_HOST, PURPOSE_CHECKPOINT,
                trainer->state.settings.threads * checkpoint_reader_bytes());
    if (trainer->options->export_to)
        arena_allow(arena, MEMORY_HOST, PURPOSE_CHECKPOINT, export_bytes());
}

static void lay_out_transfers(Trainer *trainer) {
    Arena *arena = &trainer->arena;
    int64_t tokens = trainer->options->micro_batch * trainer->options->seq_len;
    int64_t bytes = LOADER_ARRAYS * tokens * (int64_t)sizeof(int32_t);
    trainer->batch = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, bytes);
    for (int i = 0; i < FEED_SLOTS; i++) {
        trainer->staged[i] = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, bytes);
        trainer->uploaded[i] = arena_event(arena, false);
    }
    arena_allow(arena, MEMORY_HOST, PURPOSE_DATA, 2 * loader_bytes(tokens)); /* one evaluates */
    const Options *options = trainer->options;
    if (!trainer->state.settings.training || options->eval_data.count > 0 || options->test_data ||
        options->split) {
        trainer->score = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, sizeof(StepTotals));
        trainer->score_result = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, sizeof(StepTotals));
    }
    trainer->results =
        arena_take(arena, MEMORY_HOST, PURPOSE_DATA, RESULT_SLOTS * sizeof(StepState));
    for (int i = 0; i <= RESULT_SLOTS; i++)
        trainer->step_ended[i] = arena_event(arena, true);
}

void trainer_lay_out(Trainer *trainer, const TrainerConfig *blueprint, int rank, Device *device) {
    const Options *options = blueprint->options;
    const Habits *habits =
        strcmp(blueprint->backend->name, "cpu") == 0 ? &cpu_habits : &cuda_habits;
    int shard = (int)options->shard, tensor = (int)options->tensor_parallel;
    *trainer =
        (Trainer){.options = options,
                  .micro_batches = divide_up(options->global_batch,
                                             blueprint->ranks / tensor * options->micro_batch),
                  .arena = {.backend = blueprint->backend, .device = device},
                  .mesh = mesh_at((MeshPoint){blueprint->ranks / shard / tensor, shard, tensor},
                                  model_kv_replicas(blueprint->config, tensor), rank)};
    Arena *arena = &trainer->arena;
    layout_build(blueprint->table, &trainer->mesh, &trainer->layout);

    StateSettings state = {.dtype = (DType)options->precision,
                           .state_dtype = (DType)options->optimizer_state,
                           .gradient_dtype = (DType)options->grad_dtype,
                           .training = !blueprint->forward_only,
                           .offload_optimizer = options->offload & OFFLOAD_OPTIMIZER,
                           .threads = trainer_file_threads(&blueprint->device)};
    state_lay_out(&trainer->state, &trainer->layout, &state, arena);
    gatherer_lay_out(&trainer->gatherer, &trainer->state, options->reshard_after_forward, arena);
    if (state.training) {
        reducer_lay_out(&trainer->reducer, &trainer->state, arena);
        optimizer_lay_out(&trainer->optimizer, &trainer->state, arena);
    }

    DecoderSettings decoder = {.dtype = state.dtype,
                               .gradient_dtype = state.gradient_dtype,
                               .rows = options->micro_batch,
                               .seq_len = options->seq_len,
                               .loss_bytes = habits->loss_bytes,
                               .training = state.training,
                               .document_mask = blueprint->document_mask,
                               .evaluation_mask = blueprint->evaluation_mask,
                               .recompute = (Recompute)options->recompute,
                               .offload_horizon = options->offload & OFFLOAD_ACTIVATIONS
                                                      ? (int)options->offload_horizon
                                                      : 0};
    Ramp ramp = options_length_ramp(options);
    _Static_assert((int)RAMP_STAGES <= (int)DECODER_OTHER_LENGTHS, "a length for each stage");
    for (int stage = 0; stage < RAMP_STAGES && ramp.steps > 0; stage++)
        decoder.other_lengths[stage] = ramp_length(ramp, options->seq_len, stage);
    decoder_lay_out(&trainer->decoder, blueprint->config, &trainer->layout, &decoder,
                    &blueprint->device, arena);
    if (options->save_mode != SAVE_OFF)
        saver_lay_out(&trainer->saver, &trainer->state, options->save_mode == SAVE_ASYNC, arena);
    lay_out_transfers(trainer);
    if (state.training) {
        timeline_lay_out(&trainer->timeline, options->profile != NULL, arena);
        statistics_lay_out(&trainer->statistics, &trainer->state, options->statistics, RESULT_SLOTS,
                           arena);
    }
    allow_for_libraries(trainer, blueprint, habits);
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
    trainer->rules = NEW(TensorRule, trainer->layout.table->count);
    TRY(tensor_rules_make(trainer->options, trainer->layout.table, trainer->rules));
    TRY(device_check(device));
    TRY(decoder_prepare(&trainer->decoder, trainer->state.staging, STATE_CHUNK));
    if (device->backend->self_check)
        TRY(device->backend->self_check(device));
    control_mark(control, step, "connecting");
    TRY(warn_of_other_ranks_fallback(device, control));
    TRY(mesh_connect(&trainer->mesh, control, device));
    return mesh_check(&trainer->mesh);
}

void trainer_free(Trainer *trainer) {
    timeline_free(&trainer->timeline);
    free(trainer->rules);
    saver_free(&trainer->saver);
    mesh_disconnect(&trainer->mesh);
    decoder_free(&trainer->decoder);
    gatherer_free(&trainer->gatherer);
    layout_free(&trainer->layout);
    arena_free(&trainer->arena);
}

Traffic trainer_planned_traffic(const Trainer *trainer) {
    const Reducer *reducer = &trainer->reducer;
    int64_t passes = trainer->micro_batches;
    return (Traffic){.shard = gatherer_planned_bytes(&trainer->gatherer, passes) +
                              reducer_planned_bytes(reducer, GROUP_REDUCE, passes),
                     .replicate = reducer_planned_bytes(reducer, GROUP_REPLICATE, passes),
                     .tensor = passes * decoder_planned_bytes(&trainer->decoder) +
                               reducer_planned_bytes(reducer, GROUP_TENSOR, passes) +
                               reducer_planned_bytes(reducer, GROUP_KV, passes)};
}

static int64_t sent(const Trainer *trainer, Group group) {
    return trainer->mesh.groups[group] ? trainer->mesh.groups[group]->bytes_sent : 0;
}

Traffic trainer_counted_traffic(const Trainer *trainer) {
    return (Traffic){.shard = sent(trainer, GROUP_GATHER) + sent(trainer, GROUP_REDUCE),
                     .replicate = sent(trainer, GROUP_REPLICATE),
                     .tensor = sent(trainer, GROUP_TENSOR) + sent(trainer, GROUP_KV)};
}
