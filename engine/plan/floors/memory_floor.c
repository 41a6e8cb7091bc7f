#include "engine/plan/floors/memory_floor.h"

#include "engine/train/trainer.h"

/* Sets of purposes. */
enum {
    OF_PASSES =
        1 << PURPOSE_ACTIVATIONS | 1 << PURPOSE_LOSS | 1 << PURPOSE_WORKSPACE | 1 << PURPOSE_DATA,
    OF_STATE = ~OF_PASSES,
    OF_SHARDS = 1 << PURPOSE_WEIGHTS | 1 << PURPOSE_GRADIENTS | 1 << PURPOSE_OPTIMIZER,
};

static MemoryUse count(const TrainerConfig *config) {
    Trainer trainer;
    trainer_lay_out(&trainer, config, 0, NULL);
    MemoryUse use = trainer.arena.use;
    trainer_free(&trainer);
    return use;
}

static const Bytes *remember(Memo *memo, MemoKey key, const MemoryUse *use, int purposes) {
    Bytes *bytes = memo_add(memo, key, sizeof *bytes);
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        if (purposes & 1 << purpose) {
            bytes->device += use->bytes[MEMORY_DEVICE][purpose];
            bytes->host += use->bytes[MEMORY_HOST][purpose];
        }
    return bytes;
}

/* The ranks of one copy of the first stage together hold what one rank would hold of it. */
static Bytes share_of_state(MemoryFloor *floor, const TrainerConfig *config) {
    const Strategy *given = &config->strategy;
    MemoKey key = {{given->pipeline, given->chunks, given->offload_optimizer}};
    const Bytes *whole = memo_find(&floor->whole_states, key);
    if (!whole) {
        TrainerConfig alone = *config;
        Strategy *strategy = &alone.strategy;
        alone.ranks = (int)given->pipeline;
        alone.global_batch = strategy->micro_batch = 1;
        strategy->tensor = strategy->context = strategy->expert = strategy->shard = 1;
        MemoryUse use = count(&alone);
        whole = remember(&floor->whole_states, key, &use, OF_SHARDS);
    }
    int64_t ranks = given->tensor * given->context * given->shard;
    return (Bytes){whole->device / ranks, whole->host / ranks};
}

Bytes memory_floor(MemoryFloor *floor, const TrainerConfig *config, Counting counting) {
    const Strategy *s = &config->strategy;
    MemoKey passes_key = {{s->tensor, s->context, s->pipeline, s->chunks, s->expert, s->micro_batch,
                           s->recompute, s->offload_activations}};
    MemoKey state_key = {{s->tensor, s->context, s->pipeline, s->chunks, s->expert, s->shard,
                          s->reshard_after_forward, s->frozen, s->offload_optimizer, s->save_mode}};
    const Bytes *passes = memo_find(&floor->passes, passes_key),
                *state = memo_find(&floor->states, state_key);
    if ((!passes && counting >= COUNT_PASSES) || (!state && counting == COUNT_BOTH)) {
        MemoryUse use = count(config);
        passes = passes ? passes : remember(&floor->passes, passes_key, &use, OF_PASSES);
        state = state ? state : remember(&floor->states, state_key, &use, OF_STATE);
    }
    Bytes bytes = state ? *state : share_of_state(floor, config);
    return passes ? (Bytes){bytes.device + passes->device, bytes.host + passes->host} : bytes;
}

void memory_floor_free(MemoryFloor *floor) {
    memo_free(&floor->passes);
    memo_free(&floor->states);
    memo_free(&floor->whole_states);
}
