#include "engine/train/feed.h"

#include "engine/train/encoder_fields.h"
#include "kernels/span.h"

_Static_assert((int)NO_TARGET == (int)TARGET_MASKED,
               "the loader's targets go to the loss as they are");

/* Each slot starts on 256 bytes, as a buffer of its own would: cuDNN reads the documents' ends, and
 * takes only aligned addresses. */
enum { SLOT_ALIGNMENT = 256 / sizeof(int32_t) };

void feed_lay_out(Feed *feed, BatchFormat format, ShardedModel *model, int slots, Arena *arena) {
    int64_t elements = batch_elements(&format, model->settings.seq_len) +
                       TOKEN_PICK_ARRAYS * sharded_model_tokens(model);
    if (model_is_encoder(model->config))
        elements += ENCODER_FIELD_ARRAYS * sharded_model_tokens(model);
    *feed = (Feed){.format = format,
                   .model = model,
                   .slots = slots,
                   .capacity = round_up(elements, SLOT_ALIGNMENT)};
    int64_t bytes = feed->capacity * (int64_t)sizeof(int32_t);
    feed->fields = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, slots * bytes);
    feed->batches = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, slots * (int64_t)sizeof(FedBatch));
    for (int i = 0; i < FEED_SLOTS; i++) {
        feed->staged[i] = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, bytes);
        feed->uploaded[i] = arena_event(arena, false);
    }
    if (format.documents) {
        feed->counts = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, sizeof(BatchCounts));
        feed->staged_counts =
            arena_take(arena, MEMORY_HOST, PURPOSE_DATA, COUNT_SLOTS * sizeof(BatchCounts));
    }
    arena_allow(arena, MEMORY_HOST, PURPOSE_DATA,
                2 * loader_bytes(&format, model->scratch.positions)); /* one evaluates */
}

static int32_t *fields_of(const Feed *feed, int64_t micro_batch) {
    return feed->fields + micro_batch % feed->slots * feed->capacity;
}

static FedBatch *batch_of(const Feed *feed, int64_t micro_batch) {
    return &feed->batches[micro_batch % feed->slots];
}

int64_t feed_length(const Feed *feed, int64_t micro_batch) {
    return batch_of(feed, micro_batch)->loaded.seq_len;
}

static int64_t batch_tokens(const Feed *feed, const LoadedBatch *loaded) {
    return batch_rows(&feed->format) * loaded->seq_len;
}

static ContextRun own_run(const Feed *feed, const LoadedBatch *loaded) {
    return context_run(feed->model->parallel.mesh, batch_tokens(feed, loaded));
}

/* The pick follows what the loader gives. */
static int64_t pick_offset(const Feed *feed, const LoadedBatch *loaded) {
    return batch_elements(&feed->format, loaded->seq_len);
}

TokenPick feed_pick(const Feed *feed, int64_t micro_batch) {
    const FedBatch *fed = batch_of(feed, micro_batch);
    int64_t tokens = own_run(feed, &fed->loaded).count;
    if (fed->picked == tokens)
        return (TokenPick){0};
    return token_pick_of(fed->picked, tokens,
                         fields_of(feed, micro_batch) + pick_offset(feed, &fed->loaded));
}

/* Gives how many elements the device needs, which is none where all tokens have a target. */
static int64_t pick_targets(const Feed *feed, int32_t *fields, FedBatch *fed) {
    ContextRun run = own_run(feed, &fed->loaded);
    const int32_t *targets = fields + LOADER_TARGETS * batch_tokens(feed, &fed->loaded);
    fed->picked = token_pick_targets(targets + run.first, run.count,
                                     fields + pick_offset(feed, &fed->loaded));
    return fed->picked < run.count ? TOKEN_PICK_ARRAYS * run.count : 0;
}

/* Leaves at the front of the micro-batch's order that of this context rank's run alone. */
static void order_own_run(const Feed *feed, int32_t *fields, const LoadedBatch *loaded) {
    int64_t tokens = batch_tokens(feed, loaded);
    ContextRun run = own_run(feed, loaded);
    int32_t *order = fields + LOADER_ORDER * tokens, *kept = order;
    for (int64_t i = 0; i < tokens && run.count < tokens; i++)
        if (order[i] >= run.first && order[i] < run.first + run.count)
            *kept++ = (int32_t)(order[i] - run.first);
}

/* Gives `batch` its sizes, and points it into a micro-batch's fields. */
static void bind(const Feed *feed, const int32_t *fields, const LoadedBatch *loaded,
                 MicroBatch *batch) {
    const BatchFormat *format = &feed->format;
    const int32_t *table = fields + batch_table_offset(format, loaded->seq_len);
    int64_t tokens = batch_tokens(feed, loaded);
    batch->rows = batch_rows(format);
    batch->seq_len = loaded->seq_len;
    batch->inputs = fields + LOADER_INPUTS * tokens;
    batch->targets = fields + LOADER_TARGETS * tokens;
    batch->order = fields + LOADER_ORDER * tokens;
    batch->documents = (Documents){fields + LOADER_STARTS * tokens, fields + LOADER_ENDS * tokens};
    if (!format->documents) {
        batch->lengths = table;
        return;
    }
    batch->examples = (BatchExamples){.documents = format->documents,
                                      .room = format->samples,
                                      .count = loaded->samples,
                                      .tokens = loaded->tokens,
                                      .bounds = table,
                                      .types = fields + LOADER_TYPES * tokens,
                                      .labels = fields + LOADER_LABELS * tokens,
                                      .sequences = fields + LOADER_SEQUENCES * tokens};
}

/* An encoder's fields follow the pick. */
static int64_t encoder_offset(const Feed *feed, const LoadedBatch *loaded) {
    return pick_offset(feed, loaded) + TOKEN_PICK_ARRAYS * own_run(feed, loaded).count;
}

static ContextRun encoder_run(const Feed *feed, const LoadedBatch *loaded) {
    return pass_own_run(feed->model->parallel.mesh, batch_tokens(feed, loaded));
}

/* Gives where they end. */
static int64_t add_encoder_fields(const Feed *feed, int32_t *fields, const LoadedBatch *loaded) {
    MicroBatch batch = {0};
    ContextRun own = encoder_run(feed, loaded);
    bind(feed, fields, loaded, &batch);
    encoder_fields_make(feed->model->config, &batch, own, fields + encoder_offset(feed, loaded));
    return encoder_offset(feed, loaded) + ENCODER_FIELD_ARRAYS * own.count;
}

Status feed_load(Feed *feed, Loader *loader, int64_t micro_batch) {
    Device *device = feed->model->device;
    int64_t slot = feed->fed++ % FEED_SLOTS;
    int32_t *staged = feed->staged[slot];
    TRY(device_wait_event(device, feed->uploaded[slot]));
    span_begin(device, COST_DATA, "data");
    TRY(loader_next(loader, staged, &feed->last));
    FedBatch *fed = batch_of(feed, micro_batch);
    fed->loaded = feed->last;
    order_own_run(feed, staged, &fed->loaded);
    int64_t elements = pick_offset(feed, &fed->loaded) + pick_targets(feed, staged, fed);
    if (model_is_encoder(feed->model->config))
        elements = add_encoder_fields(feed, staged, &fed->loaded);
    TRY(sharded_model_set_length(feed->model, fed->loaded.seq_len));
    int64_t bytes = elements * (int64_t)sizeof(int32_t);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_DEVICE, fields_of(feed, micro_batch), staged, bytes});
    device->backend->record(device, STREAM_COMPUTE, feed->uploaded[slot]);
    span_end(device);
    return OK;
}

BatchCounts feed_own_counts(const Feed *feed) {
    const int *place = feed->model->parallel.mesh->place;
    bool is_first =
        place[AXIS_TENSOR] == 0 && place[AXIS_CONTEXT] == 0 && place[AXIS_PIPELINE] == 0;
    return is_first ? feed->last.step : (BatchCounts){0};
}

void feed_begin_step(Feed *feed, int64_t step) {
    if (!feed->counts)
        return;
    Device *device = feed->model->device;
    BatchCounts *own = &feed->staged_counts[step % COUNT_SLOTS];
    *own = feed_own_counts(feed);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_DEVICE, feed->counts, own, sizeof *own});
    Collective *world = feed->model->parallel.mesh->groups[GROUP_WORLD];
    if (world)
        collective_all_reduce(world, DTYPE_F64, sizeof *own / sizeof(double), feed->counts);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_HOST, own, feed->counts, sizeof *own});
}

int64_t feed_step_tokens(const Feed *feed, int64_t step, StepSize size) {
    return feed->counts ? (int64_t)feed->staged_counts[step % COUNT_SLOTS].tokens
                        : size.samples * size.seq_len;
}

void feed_begin_pass(const Feed *feed, int64_t micro_batch, Pass *pass, MicroBatch batch,
                     bool document_mask) {
    const int32_t *fields = fields_of(feed, micro_batch);
    const LoadedBatch *loaded = &batch_of(feed, micro_batch)->loaded;
    bind(feed, fields, loaded, &batch);
    if (model_is_encoder(feed->model->config))
        batch.encoder = encoder_fields_bind(&batch, encoder_run(feed, loaded),
                                            fields + encoder_offset(feed, loaded));
    if (!document_mask && !feed->model->settings.document_mask)
        batch.documents = (Documents){0};
    pass_begin(pass, &batch);
}

double feed_flops(const Feed *feed, const TokenFlops *flops) {
    MicroBatch batch = {0};
    bind(feed, feed->staged[(feed->fed - 1) % FEED_SLOTS], &feed->last, &batch);
    int64_t targets = 0;
    for (int64_t token = 0; token < batch_tokens(feed, &feed->last); token++)
        targets += batch.targets[token] != TARGET_MASKED;
    double sum = (double)targets * flops->per_target;
    for (int64_t row = 0; row < batch.rows; row++) {
        int64_t filled = batch.lengths ? batch.lengths[row] : batch.examples.tokens;
        for (int64_t start = 0, end; start < filled; start = end) {
            end =
                min64(document_end(&batch.documents, row * batch.seq_len + start, filled), filled);
            sum += (double)(end - start) * token_flops_in_blocks(flops, end - start);
        }
    }
    return sum;
}
