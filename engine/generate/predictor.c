#include "engine/generate/predictor.h"

#include "models/fp8_summary.h"

/* A long prompt goes through in passes, so that only the cache grows with it. */
enum { PASS_TOKENS = 256 };

Status predictor_open(Predictor *predictor, Device *device, ModelSource *source,
                      const ParamGrouping *groups, Precision precision, int64_t window) {
    *predictor = (Predictor){.arena = {.backend = device->backend, .device = device},
                             .mesh = mesh_at(ONE_RANK, 0)};
    Arena *arena = &predictor->arena;
    int threads = trainer_file_threads(&device->settings);
    TRY(source_open_weights(source, (Readers){.threads = threads}));
    DType dtype = precision_dtype(precision);
    ModelSettings settings = {.dtype = dtype,
                              .fp8 = precision == PRECISION_FP8,
                              .group_count = groups->count,
                              .group_of = groups->group_of,
                              .rows = 1,
                              .seq_len = min64(window, PASS_TOKENS),
                              .passes = 1,
                              .cache_positions = window};
    for (int i = 0; i < groups->count; i++)
        settings.groups[i] =
            (ParamGroupSpec){.state = {.dtype = param_group_dtype(groups, i, dtype),
                                       .storage = groups->storage[i],
                                       .threads = threads},
                             .sharding = DATA_PARALLEL_SHARDING};
    sharded_model_lay_out(&predictor->model, &source->config, &predictor->mesh, &settings,
                          &device->settings, arena);
    predictor->inputs = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, PASS_TOKENS * 4);
    predictor->staging = arena_take(arena, MEMORY_HOST, PURPOSE_DATA,
                                    max64(PASS_TOKENS, source->config.vocabulary) * 4);
    if (settings.fp8) {
        TRY(fp8_check_unquantised(&source->config));
        TRY(fp8_check_has_effect(&source->config, &predictor->mesh));
    }
    TRY(sharded_model_check(&predictor->model, device->backend, &device->settings));
    TRY(sharded_model_prepare(&predictor->model));
    TRY(sharded_model_load(&predictor->model, FILL_WEIGHTS, source_read, source));
    return sharded_model_ready_weights(&predictor->model, COMPRESS_NOW);
}

void predictor_close(Predictor *predictor) {
    sharded_model_free(&predictor->model);
    arena_free(&predictor->arena);
}

static Status run_pass(Predictor *predictor, const int32_t *tokens, int64_t first, int64_t count,
                       int64_t whole_length) {
    Pass *pass = predictor->model.passes;
    Device *device = pass->device;
    TRY(device_wait_stream(device, STREAM_COMPUTE)); /* for the staging buffer */
    memcpy(predictor->staging, tokens, (size_t)count * sizeof *tokens);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_DEVICE, predictor->inputs, predictor->staging, count * 4});
    pass_begin(pass, &(MicroBatch){.rows = 1,
                                   .seq_len = count,
                                   .inputs = predictor->inputs,
                                   .forward_only = true,
                                   .first_position = first,
                                   .whole_length = whole_length});
    predictor->last = step_forward_whole(&predictor->model, pass);
    return OK;
}

bool predictor_can_extend(const Predictor *predictor, int64_t length, int64_t new_length) {
    int64_t long_after = model_long_after(predictor->model.config);
    return (length > long_after) == (new_length > long_after);
}

Status predictor_feed(Predictor *predictor, const int32_t *tokens, int64_t first, int64_t count) {
    for (int64_t done = 0; done < count; done += PASS_TOKENS)
        TRY(run_pass(predictor, tokens + done, first + done, min64(PASS_TOKENS, count - done),
                     first + count));
    return OK;
}

Status predictor_logits(Predictor *predictor, float *logits, int64_t classes) {
    Pass *pass = predictor->model.passes;
    Device *device = pass->device;
    DType dtype = pass->dtype;
    const void *on_device = head_last_logits(&predictor->model.decoder.head,
                                             &predictor->last.params, pass, predictor->last.hidden);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_HOST, predictor->staging, on_device, classes * dtype_size(dtype)});
    TRY(device_wait_stream(device, STREAM_COMPUTE));
    dtype_to_floats(logits, dtype, predictor->staging, classes);
    return OK;
}
