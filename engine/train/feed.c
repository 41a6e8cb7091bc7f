#include "engine/train/feed.h"

#include <assert.h>

#include "kernels/span.h"

/* Each slot starts on 256 bytes, as a buffer of its own would: cuDNN reads the documents' ends, and
 * takes only aligned addresses. */
enum { SLOT_ALIGNMENT = 256 / sizeof(int32_t) };

void feed_lay_out(Feed *feed, const Objective *objective, ShardedModel *model, int slots,
                  Arena *arena) {
    assert(objective->fields == LOADER_ARRAYS); /* which is what the loader writes */
    int64_t rows = model->settings.rows, seq_len = model->settings.seq_len;
    *feed = (Feed){.objective = objective,
                   .model = model,
                   .slots = slots,
                   .capacity = round_up(loader_batch_elements(rows, seq_len), SLOT_ALIGNMENT)};
    int64_t bytes = feed->capacity * (int64_t)sizeof(int32_t);
    feed->fields = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, slots * bytes);
    for (int i = 0; i < FEED_SLOTS; i++) {
        feed->staged[i] = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, bytes);
        feed->uploaded[i] = arena_event(arena, false);
    }
    arena_allow(arena, MEMORY_HOST, PURPOSE_DATA,
                2 * loader_bytes(rows, seq_len)); /* one evaluates */
}

static int32_t *fields_of(const Feed *feed, int64_t micro_batch) {
    return feed->fields + micro_batch % feed->slots * feed->capacity;
}

const int32_t *feed_fields(const Feed *feed, int64_t micro_batch) {
    return fields_of(feed, micro_batch);
}

/* Leaves at the front of the micro-batch's order that of this context rank's run alone. */
static void order_own_run(int32_t *fields, const Mesh *mesh, int64_t tokens) {
    ContextRun run = context_run(mesh, tokens);
    int32_t *order = fields + LOADER_ORDER * tokens, *kept = order;
    for (int64_t i = 0; i < tokens && run.count < tokens; i++)
        if (order[i] >= run.first && order[i] < run.first + run.count)
            *kept++ = (int32_t)(order[i] - run.first);
}

Status feed_load(Feed *feed, Loader *loader, int64_t micro_batch) {
    Device *device = feed->model->device;
    int64_t slot = feed->fed++ % FEED_SLOTS, rows = feed->model->settings.rows;
    TRY(device_wait_event(device, feed->uploaded[slot]));
    span_begin(device, COST_DATA, "data");
    LoadedBatch loaded;
    TRY(loader_next(loader, feed->staged[slot], &loaded));
    order_own_run(feed->staged[slot], feed->model->parallel.mesh, rows * loaded.seq_len);
    feed->seq_len = loaded.seq_len;
    feed->step_targets = loaded.step_targets;
    TRY(sharded_model_set_length(feed->model, loaded.seq_len));
    int64_t bytes = loader_batch_elements(rows, loaded.seq_len) * (int64_t)sizeof(int32_t);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_DEVICE, fields_of(feed, micro_batch), feed->staged[slot], bytes});
    device->backend->record(device, STREAM_COMPUTE, feed->uploaded[slot]);
    span_end(device);
    return OK;
}

void feed_begin_pass(const Feed *feed, int64_t micro_batch, Pass *pass, MicroBatch batch,
                     bool document_mask) {
    batch.rows = feed->model->settings.rows;
    batch.seq_len = feed->seq_len;
    feed->objective->bind(fields_of(feed, micro_batch), &batch);
    if (!document_mask && !feed->model->settings.document_mask)
        batch.documents = (Documents){0};
    pass_begin(pass, &batch);
}
