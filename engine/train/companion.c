#include "engine/train/companion.h"

#include <stdlib.h>

#include "base/memory.h"
#include "models/cut.h"

enum { MESSAGE_ALIGNMENT = 256 };

static bool is_separate(const Companion *companion) {
    return companion->model == &companion->separate;
}

const ShardedModel *companion_lay_out_separate(Companion *companion, const TrainerConfig *config,
                                               ModelSettings settings, const Mesh *mesh,
                                               Arena *arena) {
    companion->mesh = *mesh;
    companion->mesh.kv_replicas = model_kv_replicas(config->model, mesh->size[AXIS_TENSOR]);
    settings.is_guest = true;
    sharded_model_lay_out(&companion->separate, config->model, &companion->mesh, &settings,
                          &config->device, arena);
    return &companion->separate;
}

/* Its chunks are the model's, so that the two can take each together. */
static void lay_out_head(ShardedModel *own, const ShardedModel *trained, Arena *arena) {
    int tensor_ranks = own->parallel.mesh->size[AXIS_TENSOR];
    head_lay_out(&own->decoder.head, own->settings.dtype, sharded_model_tokens(own), tensor_ranks,
                 sharded_model_logit_bytes(trained), arena);
    head_lay_out_teacher(&own->decoder.head, tensor_ranks, arena);
}

/* Its passes take turns in the buffers of one, so only the last stage's result has to wait. */
void companion_lay_out(Companion *companion, CompanionKind kind, ShardedModel *trained,
                       Arena *arena) {
    if (kind == COMPANION_NONE)
        return;
    companion->trained = trained;
    companion->model = kind == COMPANION_SEPARATE ? &companion->separate : trained;
    bool has_head = sharded_model_holds(trained, head_unit(&trained->table));
    if (has_head && is_separate(companion))
        lay_out_head(&companion->separate, trained, arena);
    companion->pass_count = has_head ? trained->settings.passes : 1;
    companion->passes = NEW(CompanionPass, companion->pass_count);
    for (int i = 0; i < companion->pass_count; i++)
        companion->passes[i].pass.output =
            i == 0 && is_separate(companion)
                ? companion->separate.passes->output
                : activations_take(arena, sharded_model_stream_bytes(companion->model));
}

void companion_free(Companion *companion) {
    free(companion->passes);
    sharded_model_free(&companion->separate);
    *companion = (Companion){0};
}

void companion_connect(Companion *companion, const Mesh *mesh) {
    memcpy(companion->mesh.groups, mesh->groups, sizeof mesh->groups);
}

void companion_reshard(Companion *companion) {
    sharded_model_reshard(&companion->separate);
}

static int64_t entering_bytes(const ShardedModel *model, int stage, int64_t seq_len) {
    return cut_bytes(model, model->settings.stages.first_unit[stage], false, seq_len);
}

MessagePart companion_message(const Companion *companion, int stage, int64_t seq_len) {
    int64_t start = round_up(entering_bytes(companion->trained, stage, seq_len), MESSAGE_ALIGNMENT);
    return (MessagePart){start, start + entering_bytes(companion->model, stage, seq_len)};
}

/* Without its LoRA the model borrows the buffers of the pass that is about to begin, and prefetches
 * for that. */
void companion_begin_turn(Companion *companion, Turn turn, Turn next) {
    CompanionPass *own = companion_pass(companion, turn.pass);
    void *output = own->pass.output;
    own->pass = is_separate(companion)
                    ? *sharded_model_begin_turn(companion->model, (Turn){.chunk = turn.chunk}, next)
                    : *sharded_model_begin_turn(companion->model, turn, turn);
    own->pass.output = output;
}
