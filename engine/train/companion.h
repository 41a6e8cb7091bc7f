/* A frozen model that takes each micro-batch forward beside the one that trains: a teacher, or the
 * reference of preference tuning.
 *
 * It is a second ShardedModel on the same mesh and in the same precision, with no gradients, master
 * weights, saved activations or dropout. Or it is the trainer's own model without its LoRA, and
 * then has only its results to itself.
 *
 * In each forward turn its stage runs first. A pipeline cuts it into as many stages as the model,
 * at its own places, and its hidden states follow the model's in the same messages. What its last
 * stage gives is kept for each pass in flight, and the objective runs its head on that.
 */
#pragma once

#include "engine/train/config.h"
#include "models/sharded_model.h"

/* What a forward pass hands to the head. A stage without the head has at most the embedding's. */
typedef struct {
    Hidden hidden;
    HeadParams params;
} HeadInput;

/* A micro-batch on its way through the companion. */
typedef struct {
    Pass pass; /* whose `output` is its own */
    HeadInput kept;
} CompanionPass;

/* It holds pointers into itself, so it stays where it was laid out. It starts zeroed. */
typedef struct {
    ShardedModel *model; /* `separate`, or the trainer's; NULL where there is no companion */
    const ShardedModel *trained;
    ShardedModel separate;
    Mesh mesh; /* the trainer's, but for how ranks share this model's GQA heads */
    CompanionPass *passes;
    int pass_count; /* one, except on the rank that has the head */
} Companion;

/* Comes first for one with weights of its own, and gives the guest of the model that trains.
 * `config` is companion_config()'s, and `settings` are those that follow from it. */
const ShardedModel *companion_lay_out_separate(Companion *companion, const TrainerConfig *config,
                                               ModelSettings settings, const Mesh *mesh,
                                               Arena *arena);
/* For any kind, after the model that trains. */
void companion_lay_out(Companion *companion, CompanionKind kind, ShardedModel *trained,
                       Arena *arena);
void companion_free(Companion *companion);

/* Once the trainer's mesh is connected. */
void companion_connect(Companion *companion, const Mesh *mesh);
/* Forgets what has been gathered, as the trainer's model does after a step. */
void companion_reshard(Companion *companion);

/* The bytes that it has, at the end of the message that enters a stage. */
typedef struct {
    int64_t start, end;
} MessagePart;

MessagePart companion_message(const Companion *companion, int stage, int64_t seq_len);

/* Of the trainer's pass of that number. */
static inline CompanionPass *companion_pass(const Companion *companion, int pass) {
    return &companion->passes[pass % companion->pass_count];
}

/* Begins the forward turn that precedes the model's `turn`, which must then be begun again. `next`
 * is the forward turn after that, or NO_TURN. */
void companion_begin_turn(Companion *companion, Turn turn, Turn next);
