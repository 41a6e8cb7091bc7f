/* Lays out a model's buffers on one rank. */
#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "models/layers/kept_tokens.h"
#include "models/layers/mixers/kv_origin.h"
#include "models/sharded_model.h"
#include "models/units/block_dropping.h"

PassSize sharded_model_pass_size(const ShardedModel *model, int64_t seq_len) {
    const ModelSettings *settings = &model->settings;
    return (PassSize){settings->dtype,
                      settings->rows,
                      seq_len,
                      model->scratch.positions,
                      context_run_most(model->parallel.mesh, settings->rows * seq_len),
                      settings->examples.documents,
                      model->scratch.padding};
}

int64_t sharded_model_stream_bytes(const ShardedModel *model) {
    return divide_up(sharded_model_tokens(model), model->parallel.mesh->size[AXIS_TENSOR]) *
           model->config->hidden * dtype_size(model->settings.dtype);
}

static bool holds_layer(const ShardedModel *model, int layer) {
    return sharded_model_holds(model, block_unit(layer));
}

static bool holds_head(const ShardedModel *model) {
    return sharded_model_holds(model, head_unit(&model->table));
}

static bool holds_experts(const ShardedModel *model) {
    for (int layer = 0; layer < model->decoder.layers; layer++)
        if (block_has_experts(&model->decoder.blocks[layer]) && holds_layer(model, layer))
            return true;
    return false;
}

static int64_t discard_bytes(const ShardedModel *model) {
    int64_t longest = 0;
    for (const Tensor *tensor = model->table.tensors;
         tensor < model->table.tensors + model->table.count; tensor++)
        if (!tensor->is_matrix && !model->groups[tensor->group].state.settings.trainable)
            longest = max64(longest, tensor->rows);
    return longest * (int64_t)sizeof(float);
}

static void lay_out_fp8(ShardedModel *model, const Fp8Needs *needs, Arena *arena) {
    bool backward = model->settings.backward;
    int64_t tokens = sharded_model_tokens(model);
    Fp8Scratch *scratch = &model->scratch.fp8;
    fp8_weights_lay_out(&model->fp8_weights, model->groups, model->group_count, arena);
    scratch->weight_scales = model->fp8_weights.inverse_scales;
    scratch->rows = activations_take(arena, tokens * max64(needs->in, backward ? needs->out : 0));
    scratch->d_transposed = activations_take(arena, needs->trained_out * fp8_padded(tokens));
    scratch->matrix = arena_take(arena, MEMORY_DEVICE, PURPOSE_GATHERED,
                                 backward || needs->casts_matrix ? needs->matrix : 0);
}

static void lay_out_linear_scratch(ShardedModel *model, Arena *arena) {
    const ModelSettings *settings = &model->settings;
    Params params = {.table = &model->table, .groups = model->groups};
    LinearNeeds needs = {0};
    for (int layer = 0; layer < model->decoder.layers; layer++)
        if (holds_layer(model, layer))
            block_need_scratch(&model->decoder.blocks[layer], &params, &needs);
    if (model->decoder.embedding.layer_inputs.size && sharded_model_holds(model, EMBEDDING_UNIT))
        linear_need(&model->decoder.embedding.layer_inputs.projection, &params, &needs);
    int64_t size = dtype_size(settings->dtype), column = sharded_model_tokens(model) * size;
    Scratch *scratch = &model->scratch;
    scratch->matrix = arena_take(arena, MEMORY_DEVICE, PURPOSE_GATHERED, needs.matrix * size);
    scratch->bias =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_GATHERED, needs.bias * (int64_t)sizeof(float));
    if (settings->fp8)
        lay_out_fp8(model, &needs.fp8, arena);
    scratch->rounding.values = activations_take(arena, needs.rounded * column);
    if (needs.rounded && model->parallel.mesh->size[AXIS_TENSOR] > 1)
        scratch->rounding.amaxes =
            activations_take(arena, sharded_model_tokens(model) * (int64_t)sizeof(float));
    scratch->low = activations_take(arena, needs.low * column);
    if (!settings->backward)
        return;
    scratch->d_low = activations_take(arena, needs.low * column);
    scratch->dropped = activations_take(arena, needs.dropped * column);
}

static void lay_out_rope_tables(const ModelConfig *config, Scratch *scratch, Arena *arena) {
    int64_t column = scratch->positions * (int64_t)sizeof(float),
            long_after = model_long_after(config);
    scratch->rope =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE, column * config->rotary_size);
    if (config->sliding_rotary_size)
        scratch->sliding_rope = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE,
                                           column * config->sliding_rotary_size);
    if (long_after && scratch->positions > long_after)
        scratch->long_rope =
            arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE, column * config->rotary_size);
}

static void lay_out_dropping(ShardedModel *model, const int64_t saved[SAVED_COUNT], Arena *arena) {
    const ModelSettings *settings = &model->settings;
    const Mesh *mesh = model->parallel.mesh;
    DroppingScratch *scratch = &model->scratch.dropping;
    int64_t tokens = settings->rows * settings->seq_len;
    scratch->granule =
        settings->examples.documents ? settings->examples.granule : settings->dropping.granule;
    scratch->stream = activations_take(arena, saved[SAVED_INPUT]);
    scratch->d_kept = tensor_parallel_take(&model->parallel, saved[SAVED_INPUT_NORMED], arena);
    if (kept_ranks(mesh) > 1)
        scratch->taken =
            activations_take(arena, kept_room(mesh, tokens, tokens, scratch->granule) *
                                        model->config->hidden * dtype_size(settings->dtype));
}

static void lay_out_scratch(ShardedModel *model, const int64_t saved[SAVED_COUNT], Arena *arena) {
    const ModelSettings *settings = &model->settings;
    const Decoder *decoder = &model->decoder;
    Scratch *scratch = &model->scratch;
    scratch->exchange = tensor_parallel_take(&model->parallel, saved[SAVED_INPUT_NORMED], arena);
    tensor_parallel_take_inbox(&model->parallel, saved[SAVED_INPUT_NORMED], arena);
    if (settings->backward) {
        if (holds_head(model) || model->parallel.mesh->size[AXIS_TENSOR] > 1) /* see cut.h */
            scratch->d_hidden =
                tensor_parallel_take(&model->parallel, saved[SAVED_INPUT_NORMED], arena);
        scratch->d_attended =
            activations_take(arena, max64(saved[SAVED_ATTENDED], saved[SAVED_CORE_RESULT]));
        model->discard = activations_take(arena, discard_bytes(model));
        scratch->d_qkv = activations_take(arena, saved[SAVED_QKV]);
    }
    if (settings->dropping.fewest)
        lay_out_dropping(model, saved, arena);
    lay_out_rope_tables(model->config, scratch, arena);
    if (!settings->cache_positions)
        return;
    scratch->caches = NEW(void *, decoder->layers);
    for (int layer = 0; layer < decoder->layers; layer++)
        scratch->caches[layer] =
            activations_take(arena, mixer_cache_bytes(&decoder->blocks[layer].mixer,
                                                      settings->dtype, settings->cache_positions));
}

/* A loan also passes through the stages between its lender and its borrowers. */
static bool carries(const ShardedModel *model, KvLoan loan) {
    for (int layer = loan.lender; loan.spec && layer <= loan.last_borrower; layer++)
        if (holds_layer(model, layer))
            return true;
    return false;
}

/* What layers take from other units than the one before them. */
static void lay_out_side_inputs(ShardedModel *model, int tensor_ranks, Arena *arena) {
    const ModelSettings *settings = &model->settings;
    const LayerInputs *inputs = &model->decoder.embedding.layer_inputs;
    int64_t tokens = sharded_model_tokens(model);
    for (int loan = 0; loan < KV_LOANS; loan++) {
        KvLoan lent = decoder_loan(&model->decoder, loan);
        int64_t bytes =
            carries(model, lent) ? kv_loan_bytes(lent.spec, settings->dtype, tokens) : 0;
        for (int i = 0; i < settings->passes; i++)
            model->passes[i].loans[loan] = activations_take(arena, bytes);
        model->scratch.d_loans[loan] = activations_take(arena, settings->backward ? bytes : 0);
    }
    LayerInputsUse use = {.dtype = settings->dtype,
                          .own = divide_up(tokens, tensor_ranks),
                          .tensor_ranks = tensor_ranks,
                          .makes = sharded_model_holds(model, EMBEDDING_UNIT),
                          .backward = settings->backward};
    for (int i = 0; i < settings->passes; i++)
        layer_inputs_lay_out_pass(inputs, &use, &model->passes[i], arena);
    layer_inputs_lay_out_scratch(inputs, &use, &model->scratch, arena);
}

static void lay_out_encoder_embedding(ShardedModel *model, int tensor_ranks, Arena *arena) {
    const EncoderEmbedding *embedding = &model->decoder.embedding.encoder;
    int64_t own = divide_up(sharded_model_tokens(model), tensor_ranks);
    for (int i = 0; i < model->settings.passes; i++)
        encoder_embedding_lay_out_pass(embedding, own, &model->passes[i], arena);
    if (model->settings.backward)
        encoder_embedding_lay_out_scratch(embedding, model->settings.dtype, own, &model->scratch,
                                          arena);
}

static int most_backward_layers(const ShardedModel *model) {
    int64_t most = 0;
    for (int chunk = 0; chunk < model->settings.stages.chunks; chunk++)
        most = max64(most, sharded_model_backward_layers(model, chunk).count);
    return (int)most;
}

static void need_saved_at(const ShardedModel *model, int layer, int64_t seq_len,
                          ActivationSettings *saved) {
    const Block *block = &model->decoder.blocks[layer];
    PassSize size = sharded_model_pass_size(model, seq_len);
    block_need_bytes(block, &size, model->parallel.mesh->size[AXIS_TENSOR], saved->bytes);
    if (model->settings.dropping.fewest)
        dropping_block_need_bytes(block, saved->bytes);
    if (model->settings.fp8)
        block_need_fp8(block, &(Params){.table = &model->table, .groups = model->groups}, &size,
                       saved);
}

void sharded_model_need_saved(const ShardedModel *model, int layer, ActivationSettings *saved) {
    need_saved_at(model, layer, model->settings.seq_len, saved);
}

/* What the experts of a group receive goes by the other ranks' micro-batches. */
void sharded_model_fit_offload(const ShardedModel *model, Pass *pass) {
    Activations *saved = &pass->saved;
    if (!saved->offloaded || !model->settings.examples.documents)
        return;
    ActivationSettings filled = {0};
    for (int layer = saved->first; layer < saved->first + saved->offloaded; layer++)
        need_saved_at(model, layer, pass->batch.seq_len, &filled);
    memcpy(saved->moved, filled.bytes, sizeof saved->moved);
    if (mesh_group_size(model->parallel.mesh, GROUP_EXPERT) > 1) {
        saved->moved[SAVED_EXPERT_RECEIVED] = saved->settings.bytes[SAVED_EXPERT_RECEIVED];
        saved->moved[SAVED_EXPERT_GATE_UP] = saved->settings.bytes[SAVED_EXPERT_GATE_UP];
    }
}

static void lay_out_passes(ShardedModel *model, int tensor_ranks, Arena *arena) {
    const ModelSettings *settings = &model->settings;
    const Decoder *decoder = &model->decoder;
    ActivationSettings saved = {.layers = most_backward_layers(model),
                                .passes = settings->passes,
                                .recompute = settings->recompute,
                                .training = settings->backward,
                                .sharers = mesh_group_sharers(model->parallel.mesh, GROUP_TENSOR),
                                .horizon = settings->offload_horizon};
    PassSize size = sharded_model_pass_size(model, settings->seq_len);
    /* A stage without a block has the stream too. */
    saved.bytes[SAVED_INPUT] = sharded_model_stream_bytes(model);
    saved.bytes[SAVED_INPUT_NORMED] = tensor_ranks * saved.bytes[SAVED_INPUT];
    for (int layer = 0; layer < decoder->layers; layer++)
        if (holds_layer(model, layer))
            sharded_model_need_saved(model, layer, &saved);
    model->passes = NEW(Pass, settings->passes);
    for (Pass *pass = model->passes; pass < model->passes + settings->passes; pass++) {
        *pass = (Pass){.device = model->device,
                       .dtype = settings->dtype,
                       .hidden = model->config->hidden,
                       .parallel = &model->parallel,
                       .scratch = &model->scratch,
                       .output = activations_take(arena, saved.bytes[SAVED_INPUT])};
        pass->expert_rows = arena_take(arena, MEMORY_HOST, PURPOSE_ACTIVATIONS,
                                       decoder->layers * model->config->experts.count *
                                           mesh_group_size(model->parallel.mesh, GROUP_EXPERT) *
                                           (int64_t)sizeof(int32_t));
        activations_lay_out(&pass->saved, &saved,
                            pass == model->passes ? NULL : &model->passes->saved, arena);
        activations_assign(&pass->saved, sharded_model_backward_layers(model, 0));
    }
    lay_out_scratch(model, saved.bytes, arena);
    if (holds_experts(model))
        model->scratch.experts = experts_lay_out_scratch(model->config, model->parallel.mesh, &size,
                                                         divide_up(size.tokens, tensor_ranks),
                                                         settings->backward, arena);
}

static int lowest_trained_unit(const ShardedModel *model) {
    const TensorTable *table = &model->table;
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        if (model->settings.groups[tensor->group].state.trainable)
            return tensor->unit;
    return head_unit(table);
}

/* In a pipeline, weights that stay gathered for the step have their gradients stay whole too. */
static void lay_out_groups(ShardedModel *model, const Mesh *mesh, Arena *arena) {
    ModelSettings *settings = &model->settings;
    const Compression *compression = &model->config->compression;
    bool pipelined = settings->stages.ranks > 1;
    for (int i = 0; i < model->table.count; i++)
        model->table.tensors[i].group = settings->group_of[i];
    if (compression_changes_weights(compression))
        compressed_weights_part(&model->table, compression, settings->groups, &model->group_count);
    if (settings->fp8)
        fp8_weights_part(&model->table, settings->groups, &model->group_count);
    if (pipelined)
        param_group_part_tied(&model->table, settings->groups, &model->group_count);
    char *staging = state_take_staging(settings->groups[0].state.threads, arena);
    for (int i = 0; i < model->group_count; i++) {
        ParamGroupSpec spec = settings->groups[i];
        spec.state.staging = staging;
        spec.reduces_once = pipelined && !spec.gather.reshard;
        param_group_lay_out(&model->groups[i], &spec,
                            (LayoutScope){&model->table, mesh, &settings->stages}, i, arena);
    }
    if (!compression_changes_weights(compression))
        return;
    compressed_weights_lay_out(&model->compressed, compression, model->groups, model->group_count,
                               arena);
    pruner_lay_out(&model->pruner, compression, model->groups, model->group_count, arena);
}

int64_t sharded_model_logit_bytes(const ShardedModel *model) {
    const ModelSettings *settings = &model->settings;
    const State *state = &model->groups[model->table.tensors[model->table.head].group].state;
    if (!settings->backward || !state->settings.trainable)
        return settings->logit_bytes;
    return max64(settings->logit_bytes,
                 head_training_logit_bytes(&model->decoder.head, settings->dtype));
}

static const ModelConfig *without_dropout(const ModelConfig *config, ModelConfig *copy) {
    *copy = *config;
    copy->embedding_dropout = copy->attention_dropout = copy->residual_dropout = 0;
    copy->lora.dropout = 0;
    return copy;
}

void sharded_model_lay_out(ShardedModel *model, const ModelConfig *config, const Mesh *mesh,
                           const ModelSettings *settings, const DeviceSettings *device,
                           Arena *arena) {
    int tensor_ranks = mesh->size[AXIS_TENSOR];
    assert(!settings->cache_positions ||
           (settings->cache_positions >= settings->seq_len && settings->rows == 1 &&
            tensor_ranks == 1 && !settings->backward && !settings->document_mask));
    *model = (ShardedModel){.config = config,
                            .settings = *settings,
                            .device = arena->device,
                            .group_count = settings->group_count,
                            .next = NO_TURN,
                            .scratch.positions =
                                settings->examples.documents
                                    ? settings->examples.longest
                                    : max64(settings->seq_len, settings->cache_positions)};
    if (settings->examples.documents)
        model->scratch.padding = divide_up(settings->examples.granule, settings->examples.longest);
    if (settings->no_dropout)
        config = model->config = without_dropout(config, &model->undropped);
    decoder_declare(&model->decoder, config, mesh, &model->table);
    if (!settings->stages.ranks)
        model->settings.stages = stages_whole(model->table.units);
    decoder_cut(&model->decoder, &model->settings.stages);
    lay_out_groups(model, mesh, arena);
    model->lowest_trained = lowest_trained_unit(model);

    tensor_parallel_lay_out(&model->parallel, mesh, arena);
    lay_out_passes(model, tensor_ranks, arena);
    lay_out_side_inputs(model, tensor_ranks, arena);
    if (model_is_encoder(config) && sharded_model_holds(model, EMBEDDING_UNIT))
        lay_out_encoder_embedding(model, tensor_ranks, arena);
    lay_out_linear_scratch(model, arena);
    if (settings->is_guest)
        return;
    if (holds_head(model))
        head_lay_out(&model->decoder.head, settings->dtype, sharded_model_tokens(model),
                     tensor_ranks, sharded_model_logit_bytes(model), arena);
    if (holds_head(model))
        next_sentence_lay_out(&model->decoder.head.next_sentence, settings->dtype,
                              settings->examples.documents,
                              divide_up(sharded_model_tokens(model), tensor_ranks), arena);
    model->workspace = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE,
                                  sharded_model_workspace_bytes(model, arena->backend, device));
}

void sharded_model_free(ShardedModel *model) {
    for (int i = 0; i < model->settings.passes; i++)
        activations_free(&model->passes[i].saved);
    free(model->passes);
    expert_parallel_free(&model->scratch.experts.rounds.parallel);
    free(model->scratch.caches);
    compressed_weights_free(&model->compressed);
    for (int i = 0; i < model->group_count; i++)
        param_group_free(&model->groups[i]);
    decoder_free(&model->decoder);
    tensor_table_free(&model->table);
    *model = (ShardedModel){0};
}
