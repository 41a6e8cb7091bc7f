/* The decoder's buffers. */
#include "models/units/decoder.h"

#include <assert.h>

#include "models/layers/rope_table.h"
#include "models/units/tensors.h"

static int windowed_layers(const ModelConfig *config) {
    int count = 0;
    for (int layer = 0; layer < config->layers; layer++)
        count += model_window(config, layer) > 0;
    return count;
}

static Workload workload_of(const Decoder *decoder) {
    const ModelConfig *config = decoder->config;
    return (Workload){.attention = decoder->attention,
                      .norm_width = config->hidden,
                      .also_unwindowed = windowed_layers(config) < config->layers,
                      .also_documents = decoder->settings.evaluation_mask,
                      .forward_only = !decoder->settings.training};
}

static Workload workload_at(const Decoder *decoder, int64_t seq_len) {
    Workload workload = workload_of(decoder);
    workload.attention.seq_len = seq_len;
    return workload;
}

static int64_t workspace_bytes(const Decoder *decoder, const Backend *backend,
                               const DeviceSettings *device) {
    Workload workload = workload_of(decoder);
    int64_t bytes = backend->workspace_bytes(device, &workload);
    for (int i = 0; i < DECODER_OTHER_LENGTHS && decoder->settings.other_lengths[i]; i++) {
        workload = workload_at(decoder, decoder->settings.other_lengths[i]);
        bytes = max64(bytes, backend->workspace_bytes(device, &workload));
    }
    return bytes;
}

Status decoder_check(const Decoder *decoder, const Backend *backend, const DeviceSettings *device) {
    Workload workload = workload_of(decoder);
    TRY(device_check_settings(backend, device, &workload));
    for (int i = 0; i < DECODER_OTHER_LENGTHS && decoder->settings.other_lengths[i]; i++) {
        workload = workload_at(decoder, decoder->settings.other_lengths[i]);
        TRY(device_check_settings(backend, device, &workload));
    }
    return OK;
}

static int64_t positions_of(const Decoder *decoder) {
    return max64(decoder->settings.seq_len, decoder->settings.cache_positions);
}

static AttentionShape attention_of(const Decoder *decoder) {
    const ModelConfig *config = decoder->config;
    const DecoderSettings *settings = &decoder->settings;
    int ranks = decoder->layout->mesh->size.tensor;
    bool hides_keys = windowed_layers(config) > 0 && config->window < positions_of(decoder);
    return attention_packed(
        (AttentionShape){.dtype = settings->dtype,
                         .batch = settings->rows,
                         .seq_len = settings->seq_len,
                         .heads = config->heads / ranks,
                         .kv_heads = max64(config->kv_heads / ranks, 1),
                         .head_size = config->head_size,
                         .window = hides_keys ? config->window : 0,
                         .dropout = settings->training ? (float)config->attention_dropout : 0,
                         .has_documents = settings->document_mask});
}

static int64_t scale_bytes(const Decoder *decoder) {
    return decoder->share * (decoder->config->norm == MODEL_NORM_LAYER ? 8 : 4);
}

static void set_tokens(Decoder *decoder, int64_t tokens) {
    const Mesh *mesh = decoder->layout->mesh;
    decoder->tokens = tokens;
    decoder->share = divide_up(tokens, mesh->size.tensor);
    decoder->own_first = mesh->place.tensor * decoder->share;
    decoder->own_count = min64(decoder->share, tokens - decoder->own_first);
}

static void lay_out_blocks(Decoder *decoder, int64_t own_bytes, int64_t all_bytes, Arena *arena) {
    const DecoderSettings *settings = &decoder->settings;
    const ModelConfig *config = decoder->config;
    const AttentionShape *attention = &decoder->attention;
    int64_t normed_heads = config->qk_norm ? attention->heads + attention->kv_heads : 0;
    int64_t column = decoder->tokens * dtype_size(settings->dtype);
    int64_t wide = decoder->layout->placements[block_tensor(decoder->config, 0, BLOCK_UP)].share;
    ActivationSettings saved = {
        .layers = (int)decoder->config->layers,
        .recompute = settings->recompute,
        .training = settings->training,
        .horizon = settings->offload_horizon,
        .bytes = {[SAVED_INPUT] = own_bytes,
                  [SAVED_INPUT_SCALE] = scale_bytes(decoder),
                  [SAVED_INPUT_NORMED] = all_bytes,
                  [SAVED_RAW_HEADS] = column * normed_heads * attention->head_size,
                  [SAVED_QKV] = column * attention_qkv_width(attention),
                  [SAVED_ATTENDED] = column * attention->heads * attention->head_size,
                  [SAVED_LOG_SUM_EXP] = decoder->tokens * attention->heads * 4,
                  [SAVED_MIDDLE] = config->parallel_residual ? 0 : own_bytes,
                  [SAVED_MIDDLE_SCALE] = scale_bytes(decoder),
                  [SAVED_MIDDLE_NORMED] = all_bytes,
                  [SAVED_GATE_UP] = column * (model_is_gated(config) ? 2 : 1) * wide,
                  [SAVED_GATED] = column * wide}};
    activations_lay_out(&decoder->activations, &saved, arena);
    if (!settings->training)
        return;
    decoder->d_residual = arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, all_bytes);
    decoder->d_attended =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, saved.bytes[SAVED_ATTENDED]);
    decoder->d_qkv = arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, saved.bytes[SAVED_QKV]);
}

static void lay_out_loss(Decoder *decoder, Arena *arena) {
    int ranks = decoder->layout->mesh->size.tensor;
    int64_t row_bytes =
        decoder->layout->placements[EMBEDDING_TENSOR].share * dtype_size(decoder->settings.dtype);
    int64_t most = max64(decoder->settings.loss_bytes / row_bytes / 8 * 8, 8);
    int64_t even = round_up(divide_up(decoder->tokens, divide_up(decoder->tokens, most)), 8);
    decoder->chunk = decoder->settings.cache_positions ? 1 : min64(even, decoder->tokens);
    decoder->logits = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, decoder->chunk * row_bytes);
    decoder->losses = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS, 2 * decoder->tokens * 4);
    if (ranks > 1)
        decoder->statistics = arena_take(arena, MEMORY_DEVICE, PURPOSE_LOSS,
                                         ranks * decoder->chunk * (int64_t)sizeof(LogitStatistics));
}

void decoder_lay_out(Decoder *decoder, const ModelConfig *config, const Layout *layout,
                     const DecoderSettings *settings, const DeviceSettings *device, Arena *arena) {
    int ranks = layout->mesh->size.tensor;
    *decoder = (Decoder){
        .config = config, .layout = layout, .device = arena->device, .settings = *settings};
    tensor_parallel_lay_out(&decoder->parallel, layout->mesh, arena);
    decoder->attention = attention_of(decoder);
    assert(!settings->cache_positions || settings->cache_positions >= settings->seq_len);
    set_tokens(decoder, settings->rows * settings->seq_len);
    int64_t own_bytes = decoder->share * config->hidden * dtype_size(settings->dtype);
    lay_out_blocks(decoder, own_bytes, ranks * own_bytes, arena);
    lay_out_loss(decoder, arena);
    decoder->exchange = arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, ranks * own_bytes);
    decoder->final = arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, own_bytes);
    decoder->final_normed =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, ranks * own_bytes);
    decoder->final_scale =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS, scale_bytes(decoder));
    decoder->rope = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE,
                               positions_of(decoder) * config->rotary_size * 4);
    assert(!settings->cache_positions ||
           (settings->rows == 1 && ranks == 1 && !settings->training && !settings->document_mask));
    decoder->cache = arena_take(arena, MEMORY_DEVICE, PURPOSE_ACTIVATIONS,
                                config->layers * settings->cache_positions * 2 * config->kv_heads *
                                    config->head_size * dtype_size(settings->dtype));
    decoder->workspace = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE,
                                    workspace_bytes(decoder, arena->backend, device));
}

Status decoder_set_length(Decoder *decoder, int64_t seq_len) {
    if (seq_len == decoder->prepared_length)
        return OK;
    decoder->prepared_length = seq_len;
    Workload workload = workload_at(decoder, seq_len);
    return decoder->device->backend->prepare(decoder->device, &workload, decoder->workspace);
}

Status decoder_prepare(Decoder *decoder, void *staging, int64_t staging_bytes) {
    const ModelConfig *config = decoder->config;
    if (config->learned_positions && positions_of(decoder) > config->max_positions)
        return fail(
            ERROR_INPUT,
            "a length of %lld is beyond the model's %lld learned positions; lower --seq-len",
            (long long)positions_of(decoder), (long long)config->max_positions);
    Device *device = decoder->device;
    TRY(decoder_set_length(decoder, decoder->settings.seq_len));
    if (config->rotary_size == 0)
        return OK;
    int64_t size = config->rotary_size, rows = staging_bytes / (size * 4);
    for (int64_t first = 0; first < positions_of(decoder); first += rows) {
        int64_t count = min64(rows, positions_of(decoder) - first);
        rope_table_fill(&decoder->config->rope, size, first, count, staging);
        device->backend->copy(
            device, STREAM_COMPUTE,
            &(Copy){COPY_TO_DEVICE, decoder->rope + first * size, staging, count * size * 4});
        TRY(device_wait_stream(device, STREAM_COMPUTE));
    }
    return OK;
}

void decoder_free(Decoder *decoder) {
    activations_free(&decoder->activations);
}

void decoder_begin(Decoder *decoder, const MicroBatch *batch) {
    decoder->batch = *batch;
    decoder->batch.forward_only |= !decoder->settings.training;
    assert(!batch->document_mask || decoder->settings.document_mask ||
           (decoder->settings.evaluation_mask && batch->forward_only));
    decoder->batch.document_mask |= decoder->settings.document_mask;
    if (!decoder->batch.document_mask)
        decoder->batch.documents = (Documents){0};
    decoder->activations.passing = decoder->batch.forward_only;
    decoder->residual = NULL;
    set_tokens(decoder, batch->rows * batch->seq_len);
    assert(decoder->own_count > 0 && batch->rows <= decoder->settings.rows &&
           batch->seq_len <= decoder->settings.seq_len);
    assert(batch->first_position == 0 ||
           batch->first_position + batch->seq_len <= decoder->settings.cache_positions);
}

int64_t decoder_planned_bytes(const Decoder *decoder) {
    const DecoderSettings *settings = &decoder->settings;
    int64_t layers = decoder->config->layers, peers = decoder->layout->mesh->size.tensor - 1;
    /* The embedding and the head exchange twice each, and a block four times each way. A block that
     * is recomputed, as all but the last are, gathers twice more and, in full, scatters once. A
     * parallel residual saves that scatter, and one gather of the backward pass. */
    int64_t serial = !decoder->config->parallel_residual;
    int64_t again = settings->recompute == RECOMPUTE_FULL        ? 2 + serial
                    : settings->recompute == RECOMPUTE_SELECTIVE ? 2
                                                                 : 0;
    int64_t exchanges = 4 + (7 + serial) * layers + again * (layers - 1);
    return peers *
           (exchanges * decoder->share * decoder->config->hidden * dtype_size(settings->dtype) +
            decoder->tokens * (int64_t)sizeof(LogitStatistics));
}
