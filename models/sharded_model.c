/* A model's parameters on their way through a step. */
#include "models/sharded_model.h"

static bool trains(const ParamGroup *group) {
    return group->state.settings.trainable;
}

Status sharded_model_load(ShardedModel *model, StateFill fill, StateSource source, void *context) {
    for (int i = 0; i < model->group_count; i++)
        TRY(state_fill(&model->groups[i].state, fill, source, context));
    return OK;
}

static void make_weights(const ShardedModel *model, WeightsToCast which) {
    compressed_weights_make(&model->compressed, which);
    fp8_weights_cast(&model->fp8_weights, which);
}

Status sharded_model_ready_weights(ShardedModel *model, CompressionStart start) {
    const Compression *compression = &model->config->compression;
    model->is_compressing = start != COMPRESS_LATER && compression_is_any(compression);
    model->compressed.has_begun = model->is_compressing;
    model->scratch.rounding.bits = model->is_compressing ? compression->activation_bits : 0;
    if (start == COMPRESS_NOW)
        TRY(pruner_choose(&model->pruner));
    make_weights(model, CAST_ALL);
    sharded_model_reshard(model);
    return OK;
}

void sharded_model_renew_weights(const ShardedModel *model) {
    make_weights(model, CAST_TRAINED);
}

LayerRange sharded_model_backward_layers(const ShardedModel *model, int chunk) {
    Stage stage = sharded_model_stage(model, chunk);
    int64_t end = min64(stage.end - block_unit(0), model->decoder.layers);
    int64_t first = max64(max64(stage.first, model->lowest_trained) - block_unit(0), 0);
    return (LayerRange){(int)first, (int)max64(end - first, 0)};
}

Pass *sharded_model_begin_turn(ShardedModel *model, Turn turn, Turn next) {
    Pass *pass = &model->passes[turn.pass];
    model->next = next;
    activations_assign(&pass->saved, sharded_model_backward_layers(model, turn.chunk));
    return pass;
}

/* The embedding and the head are still there from the forward turn. */
UnitWalk sharded_model_walk(const ShardedModel *model, Turn turn) {
    if (turn.chunk == NO_TURN.chunk)
        return (UnitWalk){0};
    Stage stage = sharded_model_stage(model, turn.chunk);
    LayerRange layers = sharded_model_backward_layers(model, turn.chunk);
    return turn.backward ? (UnitWalk){block_unit(layers.first + layers.count - 1), TOWARD_EMBEDDING,
                                      layers.count}
                         : (UnitWalk){stage.first, TOWARD_HEAD, stage.end - stage.first};
}

static GatherWindow window_at(const ShardedModel *model, int unit, Prefetch prefetch) {
    const Stages *stages = &model->settings.stages;
    UnitWalk walk =
        sharded_model_walk(model, (Turn){.chunk = stages_find(stages, unit) / stages->ranks,
                                         .backward = prefetch == TOWARD_EMBEDDING});
    walk.count -= (unit - walk.unit) * walk.step;
    walk.unit = unit;
    return unit_walk_window(walk, sharded_model_walk(model, model->next));
}

Params sharded_model_gather(ShardedModel *model, int unit, Prefetch prefetch) {
    Params params = {.table = &model->table, .groups = model->groups, .discard = model->discard};
    GatherWindow window = window_at(model, unit, prefetch);
    for (int i = 0; i < model->group_count; i++)
        params.weights[i] = gatherer_get(&model->groups[i].gatherer, &window);
    return params;
}

void sharded_model_reshard(ShardedModel *model) {
    for (int i = 0; i < model->group_count; i++)
        gatherer_invalidate(&model->groups[i].gatherer);
}

/* The head adds a term for each chunk, to the embedding's matrix if that is tied. */
int64_t sharded_model_gradient_terms(const ShardedModel *model, int unit) {
    const Head *head = &model->decoder.head;
    int64_t chunks = head->chunk ? divide_up(sharded_model_tokens(model), head->chunk) : 1;
    return unit == head_unit(&model->table)       ? chunks
           : unit == EMBEDDING_UNIT && head->tied ? chunks + 1
                                                  : 1;
}

void sharded_model_open_gradients(ShardedModel *model, int unit, Accumulation accumulation,
                                  Params *params) {
    accumulation.terms = sharded_model_gradient_terms(model, unit);
    for (int i = 0; i < model->group_count; i++)
        if (trains(&model->groups[i]))
            params->gradients[i] = reducer_open(&model->groups[i].reducer, unit, accumulation);
}

void sharded_model_reduce_gradients(ShardedModel *model, int unit, Accumulation accumulation) {
    accumulation.terms = sharded_model_gradient_terms(model, unit);
    for (int i = 0; i < model->group_count; i++)
        if (trains(&model->groups[i]))
            reducer_close(&model->groups[i].reducer, unit, accumulation);
}

void sharded_model_finish_gradients(ShardedModel *model) {
    for (int i = 0; i < model->group_count; i++)
        if (trains(&model->groups[i]))
            reducer_finish(&model->groups[i].reducer);
    compressed_weights_mask_gradients(&model->compressed);
}
