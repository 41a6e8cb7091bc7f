/* What a model's rank sends in a training step, for the plan. */
#include <stdlib.h>

#include "base/memory.h"
#include "models/cut.h"

/* What one turn sends, as it is being added up. */
typedef struct {
    const ShardedModel *model;
    const Mesh *mesh;
    int64_t tokens; /* this context rank's, of a micro-batch at the full length */
    bool is_extra;  /* as Turn has it */
    Traffic traffic;
} Tally;

static int tensor_ranks(const Tally *tally) {
    return tally->mesh->size[AXIS_TENSOR];
}

/* Of a column of this tensor rank's tokens. */
static int64_t column_bytes(const Tally *tally) {
    return divide_up(tally->tokens, tensor_ranks(tally)) * dtype_size(tally->model->settings.dtype);
}

static void add_exchanges(Tally *tally, int count, int64_t width) {
    tally->traffic.bytes[AXIS_TENSOR] +=
        column_bytes(tally) * width * count * (tensor_ranks(tally) - 1);
}

static void add_stream_exchanges(Tally *tally, int count) {
    add_exchanges(tally, count, tally->model->config->hidden);
}

/* Per-layer inputs send their table's rows each way, and the stream's gradient once more. An
 * encoder gathers that after its norm. */
static void add_embedding(Tally *tally, bool backward) {
    int64_t inputs = tally->model->decoder.embedding.layer_inputs.projection.out;
    add_stream_exchanges(tally, !backward || inputs || model_is_encoder(tally->model->config));
    add_exchanges(tally, 1, inputs);
}

static void add_head_forward(Tally *tally, int64_t token_bytes) {
    add_stream_exchanges(tally, 1);
    tally->traffic.bytes[AXIS_TENSOR] += (tensor_ranks(tally) - 1) * tally->tokens * token_bytes;
}

/* It runs both ways in the backward turn. */
static void add_head(Tally *tally) {
    add_head_forward(tally, sizeof(LogitStatistics));
    add_stream_exchanges(tally, 1 + !tally->model->decoder.head.after_cut);
}

/* A router's counts go to the experts' ranks, and are all-reduced along the axes that split a
 * sequence. */
static void add_router(Tally *tally) {
    const ExpertSpec *experts = &tally->model->config->experts;
    int64_t counts = experts->balance_coefficient > 0 && !tally->is_extra
                         ? tally->model->settings.rows * experts->count
                         : 0;
    for (Axis axis = AXIS_TENSOR; axis <= AXIS_CONTEXT; axis++) {
        int ranks = tally->mesh->size[axis];
        tally->traffic.bytes[axis] +=
            2 * divide_up(counts, ranks) * (ranks - 1) * (int64_t)sizeof(float);
    }
    tally->traffic.bytes[TRAFFIC_EXPERTS] += (mesh_group_size(tally->mesh, GROUP_EXPERT) - 1) *
                                             experts->count * (int64_t)sizeof(int32_t);
}

/* What each pass over a block sends, be it forward, forward again or backward. Rows go to their
 * experts and back, with balanced routing. */
static void add_passes(Tally *tally, const Block *block, int passes) {
    const ModelConfig *config = tally->model->config;
    int ranks = mesh_group_size(tally->mesh, GROUP_EXPERT);
    int64_t share = column_bytes(tally) * config->experts.chosen * config->hidden / ranks;
    tally->traffic.bytes[AXIS_TENSOR] +=
        passes * block_sum_bytes(block, tally->tokens, tensor_ranks(tally));
    if (block_has_experts(block))
        tally->traffic.bytes[TRAFFIC_EXPERTS] += 2 * share * passes * (ranks - 1);
}

static void add_head_exchanges(Tally *tally, const Block *block, bool backward) {
    const ModelSettings *settings = &tally->model->settings;
    tally->traffic.bytes[AXIS_CONTEXT] += head_exchange_bytes_sent(
        mixer_exchange(&block->mixer), settings->dtype,
        settings->rows * sharded_model_usual_length(tally->model), backward);
}

/* The amaxes of a layer's input, where tensor ranks split that and it is quantised. */
static void add_rounding(Tally *tally, const Linear *linear, int times) {
    tally->traffic.bytes[AXIS_TENSOR] +=
        times * rounded_input_bytes_sent(linear->rounding, tally->tokens, tensor_ranks(tally));
}

/* For its weight's gradient, and if its forward pass is repeated. */
static void add_backward_rounding(Tally *tally, const Linear *linear, bool again) {
    Params params = {.table = &tally->model->table, .groups = tally->model->groups};
    add_rounding(tally, linear, linear_reads_input(linear, &params) + again);
}

static void add_block_forward(Tally *tally, const Block *block) {
    add_stream_exchanges(tally, block_forward_exchanges(block));
    add_passes(tally, block, 1);
    add_rounding(tally, mixer_output(&block->mixer), 1);
    add_rounding(tally, &block->feed_forward.down, 1);
    add_head_exchanges(tally, block, false);
    if (block_has_experts(block))
        add_router(tally);
}

static void add_block_backward(Tally *tally, const Block *block, Recompute recompute) {
    add_stream_exchanges(tally, block_exchanges(block, recompute) - block_forward_exchanges(block));
    add_passes(tally, block, 1 + (recompute == RECOMPUTE_FULL));
    bool to_the_end = recompute == RECOMPUTE_FULL && block->post_norms;
    add_backward_rounding(tally, mixer_output(&block->mixer),
                          to_the_end || (recompute == RECOMPUTE_FULL && !block->parallel_residual));
    add_backward_rounding(tally, &block->feed_forward.down, to_the_end);
    if (recompute == RECOMPUTE_FULL)
        add_head_exchanges(tally, block, false);
    add_head_exchanges(tally, block, true);
}

static void add_message(Tally *tally, int unit, bool backward) {
    tally->traffic.bytes[AXIS_PIPELINE] +=
        cut_bytes(tally->model, unit, backward, sharded_model_usual_length(tally->model));
}

static void add_forward(Tally *tally, int chunk) {
    const ShardedModel *model = tally->model;
    Stage stage = sharded_model_stage(model, chunk);
    if (stage.first == EMBEDDING_UNIT)
        add_embedding(tally, false);
    for (int unit = stage.first; unit < stage.end; unit++)
        if (is_block_unit(&model->table, unit))
            add_block_forward(tally, &model->decoder.blocks[unit - block_unit(0)]);
    if (stage.end < model->table.units)
        add_message(tally, stage.end, false);
}

/* With `resident`, the last block's activations are still there. */
static void add_backward(Tally *tally, int chunk, bool resident) {
    const ShardedModel *model = tally->model;
    Stage stage = sharded_model_stage(model, chunk);
    LayerRange layers = sharded_model_backward_layers(model, chunk);
    if (stage.end == model->table.units)
        add_head(tally);
    else
        add_stream_exchanges(tally, cut_gathers(model, stage.end));
    for (int i = 0; i < layers.count; i++)
        add_block_backward(tally, &model->decoder.blocks[layers.first + i],
                           resident && i == layers.count - 1 ? RECOMPUTE_NONE
                                                             : model->settings.recompute);
    if (stage.first != EMBEDDING_UNIT)
        add_message(tally, stage.first, true);
    else if (model->lowest_trained == EMBEDDING_UNIT)
        add_embedding(tally, true);
}

static Tally tally_of(const ShardedModel *model) {
    const Mesh *mesh = model->parallel.mesh;
    return (Tally){
        .model = model,
        .mesh = mesh,
        .tokens =
            context_run(mesh, model->settings.rows * sharded_model_usual_length(model)).count};
}

Traffic sharded_model_turn_traffic(const ShardedModel *model, Turn turn, bool resident) {
    Tally tally = tally_of(model);
    tally.is_extra = turn.is_extra;
    if (turn.backward)
        add_backward(&tally, turn.chunk, resident);
    else
        add_forward(&tally, turn.chunk);
    return tally.traffic;
}

int64_t sharded_model_head_traffic(const ShardedModel *model, int64_t token_bytes) {
    Tally tally = tally_of(model);
    if (!sharded_model_holds(model, head_unit(&model->table)))
        return 0;
    add_head_forward(&tally, token_bytes);
    return tally.traffic.bytes[AXIS_TENSOR];
}

typedef enum { TURN_FORWARD, TURN_EXTRA, TURN_BACKWARD, TURN_RESIDENT, TURN_KINDS } TurnKind;

static TurnKind kind_of(const Turn *turns, int64_t index) {
    if (!turns[index].backward)
        return turns[index].is_extra ? TURN_EXTRA : TURN_FORWARD;
    Turn before = turns[index - 1];
    return !before.backward && before.pass == turns[index].pass &&
                   before.chunk == turns[index].chunk
               ? TURN_RESIDENT
               : TURN_BACKWARD;
}

/* Gives the count of micro-batches. */
static int64_t add_turns(const ShardedModel *model, const Turn *turns, int64_t count,
                         Traffic *traffic) {
    int64_t counts[MAX_STAGES][TURN_KINDS] = {0};
    for (int64_t i = 0; i < count; i++)
        counts[turns[i].chunk][kind_of(turns, i)]++;
    for (int chunk = 0; chunk < model->settings.stages.chunks; chunk++)
        for (TurnKind kind = 0; kind < TURN_KINDS; kind++) {
            Turn turn = {
                .chunk = chunk, .backward = kind >= TURN_BACKWARD, .is_extra = kind == TURN_EXTRA};
            Traffic each = sharded_model_turn_traffic(model, turn, kind == TURN_RESIDENT);
            for (int i = 0; i < TRAFFIC_KINDS; i++)
                traffic->bytes[i] += counts[chunk][kind] * each.bytes[i];
        }
    return counts[0][TURN_FORWARD];
}

/* Those of the gathers that the turns ask for, in order. The caller frees them. */
static GatherWindow *list_windows(const ShardedModel *model, const Turn *turns, int64_t count,
                                  int64_t *listed) {
    GatherWindow *windows = NULL;
    for (int64_t i = 0; i < count; i++) {
        UnitWalk walk = sharded_model_walk(model, turns[i]);
        UnitWalk next = sharded_model_walk(model, i + 1 < count ? turns[i + 1] : NO_TURN);
        for (; walk.count > 0; unit_walk_take(&walk))
            APPEND(windows, *listed) = unit_walk_window(walk, next);
    }
    return windows;
}

Traffic sharded_model_planned_traffic(const ShardedModel *model, const Turn *turns, int64_t count) {
    Traffic traffic = {0};
    GroupUse use = {.micro_batches = add_turns(model, turns, count, &traffic)};
    GatherWindow *windows = list_windows(model, turns, count, &use.window_count);
    use.windows = windows;
    for (int i = 0; i < model->group_count; i++)
        param_group_plan_traffic(&model->groups[i], &use, &traffic);
    free(windows);
    return traffic;
}
