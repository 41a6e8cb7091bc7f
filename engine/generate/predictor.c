#include "engine/generate/predictor.h"

#include "engine/train/trainer.h"

/* A long prompt goes through in passes, so that only the cache grows with it. */
enum { PASS_TOKENS = 256 };

Status predictor_open(Predictor *predictor, Device *device, ModelSource *source, DType dtype,
                      int64_t window) {
    *predictor = (Predictor){.arena = {.backend = device->backend, .device = device},
                             .mesh = mesh_at((MeshPoint){1, 1, 1}, 1, 0)};
    Arena *arena = &predictor->arena;
    int threads = trainer_file_threads(&device->settings);
    TRY(source_open_weights(source, threads));
    layout_build(&source->table, &predictor->mesh, &predictor->layout);
    state_lay_out(&predictor->state, &predictor->layout,
                  &(StateSettings){.dtype = dtype, .threads = threads}, arena);
    decoder_lay_out(&predictor->decoder, &source->config, &predictor->layout,
                    &(DecoderSettings){.dtype = dtype,
                                       .rows = 1,
                                       .seq_len = min64(window, PASS_TOKENS),
                                       .cache_positions = window},
                    &device->settings, arena);
    predictor->inputs = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, PASS_TOKENS * 4);
    predictor->staging = arena_take(arena, MEMORY_HOST, PURPOSE_DATA,
                                    max64(PASS_TOKENS, source->config.vocabulary) * 4);
    TRY(device_check(device));
    TRY(decoder_prepare(&predictor->decoder, predictor->state.staging, STATE_CHUNK));
    TRY(state_clear(&predictor->state));
    return state_fill(&predictor->state, 1, source_read, source);
}

void predictor_close(Predictor *predictor) {
    decoder_free(&predictor->decoder);
    layout_free(&predictor->layout);
    arena_free(&predictor->arena);
}

static const void *unit_weights(const Predictor *predictor, int64_t unit) {
    return dtype_at(predictor->state.settings.dtype, predictor->state.weights,
                    predictor->layout.units[unit].offset);
}

static Status run_pass(Predictor *predictor, const int32_t *tokens, int64_t first, int64_t count) {
    Decoder *decoder = &predictor->decoder;
    Device *device = decoder->device;
    TRY(device_wait_stream(device, STREAM_COMPUTE)); /* for the staging buffer */
    memcpy(predictor->staging, tokens, (size_t)count * sizeof *tokens);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_DEVICE, predictor->inputs, predictor->staging, count * 4});
    decoder_begin(decoder, &(MicroBatch){.rows = 1,
                                         .seq_len = count,
                                         .inputs = predictor->inputs,
                                         .first_position = first});
    embedding_forward(decoder, unit_weights(predictor, 0));
    for (int layer = 0; layer < decoder->config->layers; layer++)
        block_forward(decoder, layer, unit_weights(predictor, layer + 1));
    return OK;
}

Status predictor_feed(Predictor *predictor, const int32_t *tokens, int64_t first, int64_t count) {
    for (int64_t done = 0; done < count; done += PASS_TOKENS)
        TRY(run_pass(predictor, tokens + done, first + done, min64(PASS_TOKENS, count - done)));
    return OK;
}

Status predictor_logits(Predictor *predictor, float *logits, int64_t classes) {
    Decoder *decoder = &predictor->decoder;
    Device *device = decoder->device;
    DType dtype = decoder->settings.dtype;
    int64_t layers = decoder->config->layers;
    head_last_logits(decoder, &(HeadUnits){.weights = unit_weights(predictor, layers + 1),
                                           .matrix_weights = unit_weights(
                                               predictor, decoder->config->tied ? 0 : layers + 1)});

    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_HOST, predictor->staging, decoder->logits, classes * dtype_size(dtype)});
    TRY(device_wait_stream(device, STREAM_COMPUTE));
    dtype_to_floats(logits, dtype, predictor->staging, classes);
    return OK;
}
