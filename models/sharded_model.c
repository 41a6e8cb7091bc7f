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

LayerRange sharded_model_backward_layers(const ShardedModel *model, int chunk) {
    Stage stage = sharded_model_stage(model, chunk);
    int64_t end = min64(stage.end - block_unit(0), model->decoder.layers);
    int64_t first = max64(stage.first - block_unit(0), sharded_model_lowest_layer(model));
    return (LayerRange){(int)first, (int)max64(end - first, 0)};
}

Pass *sharded_model_begin_turn(ShardedModel *model, Turn turn, Turn next) {
    Pass *pass = &model->passes[turn.pass];
    model->next = next;
    activations_assign(&pass->saved, sharded_model_backward_layers(model, turn.chunk));
    return pass;
}

Params sharded_model_gather(ShardedModel *model, int unit, Prefetch prefetch) {
    Params params = {.table = &model->table, .groups = model->groups, .discard = model->discard};
    for (int i = 0; i < model->group_count; i++)
        params.weights[i] = gatherer_get(&model->groups[i].gatherer, unit, prefetch);
    return params;
}

void sharded_model_reshard(ShardedModel *model) {
    for (int i = 0; i < model->group_count; i++)
        gatherer_invalidate(&model->groups[i].gatherer);
}

void sharded_model_open_gradients(ShardedModel *model, int unit, Accumulation accumulation,
                                  Params *params) {
    for (int i = 0; i < model->group_count; i++)
        if (trains(&model->groups[i]))
            params->gradients[i] = reducer_open(&model->groups[i].reducer, unit, accumulation);
}

void sharded_model_reduce_gradients(ShardedModel *model, int unit, Accumulation accumulation) {
    for (int i = 0; i < model->group_count; i++)
        if (trains(&model->groups[i]))
            reducer_close(&model->groups[i].reducer, unit, accumulation);
}

void sharded_model_finish_gradients(ShardedModel *model) {
    for (int i = 0; i < model->group_count; i++)
        if (trains(&model->groups[i]))
            reducer_finish(&model->groups[i].reducer);
}

/* The last block's activations are still there. */
static Recompute recompute_of(const ShardedModel *model, int layer) {
    return layer < model->decoder.layers - 1 ? model->settings.recompute : RECOMPUTE_NONE;
}

/* Forward, perhaps forward again, and backward. Below what trains, only the first. */
static int passes_over(const ShardedModel *model, int layer) {
    if (layer < sharded_model_lowest_layer(model))
        return 1;
    return 2 + (recompute_of(model, layer) == RECOMPUTE_FULL);
}

/* This context rank's, of a micro-batch at the full length. */
static int64_t run_tokens(const ShardedModel *model) {
    return context_run(model->parallel.mesh, model->settings.rows * model->settings.seq_len).count;
}

/* Each router all-reduces its sequences' counts along the axes that split a sequence. */
static int64_t balance_bytes_sent(const ShardedModel *model, Axis axis) {
    const ExpertSpec *experts = &model->config->experts;
    int ranks = model->parallel.mesh->size[axis];
    int64_t counts = experts->balance_coefficient > 0 ? model->settings.rows * experts->count : 0;
    return 2 * divide_up(counts, ranks) * (ranks - 1) * model_expert_layers(model->config) *
           (int64_t)sizeof(float);
}

/* The embedding and the head exchange twice each. */
static int64_t activation_bytes_sent(const ShardedModel *model) {
    const ModelSettings *settings = &model->settings;
    const Decoder *decoder = &model->decoder;
    int64_t exchanges = 4, tokens = run_tokens(model);
    int ranks = model->parallel.mesh->size[AXIS_TENSOR];
    int64_t sums = 0, inputs = decoder->embedding.layer_inputs.projection.out;
    if (inputs) { /* their table's rows go each way, and the stream's gradient once more */
        bool backward = model->lowest_trained == EMBEDDING_UNIT;
        exchanges += backward;
        sums = (1 + backward) * inputs * (ranks - 1) * divide_up(tokens, ranks) *
               dtype_size(settings->dtype);
    }
    for (int layer = 0; layer < decoder->layers; layer++) {
        const Block *block = &decoder->blocks[layer];
        int passes = passes_over(model, layer);
        exchanges += passes > 1 ? block_exchanges(block, recompute_of(model, layer))
                                : block_forward_exchanges(block);
        sums += passes * block_sum_bytes(block, tokens, ranks);
    }
    int64_t share = divide_up(tokens, ranks) * model->config->hidden * dtype_size(settings->dtype);
    return (ranks - 1) * (exchanges * share + tokens * (int64_t)sizeof(LogitStatistics)) +
           balance_bytes_sent(model, AXIS_TENSOR) + sums;
}

/* With balanced routing. Each pass sends rows out and back, and the first its counts too. */
static int64_t routed_bytes_sent(const ShardedModel *model) {
    const ModelSettings *settings = &model->settings;
    const Mesh *mesh = model->parallel.mesh;
    const ExpertSpec *experts = &model->config->experts;
    int64_t passes = 0;
    for (int layer = 0; layer < model->decoder.layers; layer++)
        if (block_has_experts(&model->decoder.blocks[layer]))
            passes += passes_over(model, layer);
    int ranks = mesh_group_size(mesh, GROUP_EXPERT);
    int64_t rows = divide_up(run_tokens(model), mesh->size[AXIS_TENSOR]) * experts->chosen;
    int64_t share = rows * model->config->hidden * dtype_size(settings->dtype) / ranks;
    int64_t counts = model_expert_layers(model->config) * experts->count * (int64_t)sizeof(int32_t);
    return (ranks - 1) * (2 * passes * share + counts);
}

Traffic sharded_model_planned_traffic(const ShardedModel *model, int64_t micro_batches) {
    Traffic traffic = {.bytes[AXIS_TENSOR] = micro_batches * activation_bytes_sent(model),
                       .bytes[AXIS_CONTEXT] =
                           micro_batches * balance_bytes_sent(model, AXIS_CONTEXT),
                       .bytes[TRAFFIC_EXPERTS] = micro_batches * routed_bytes_sent(model)};
    for (int i = 0; i < model->group_count; i++)
        param_group_plan_traffic(&model->groups[i], micro_batches, &traffic);
    return traffic;
}
