#include "engine/train/feed.h"

#include "engine/train/encoder_fields.h"
#include "kernels/span.h"

_Static_assert((int)NO_TARGET == (int)TARGET_MASKED,
               "the loader's targets go to the loss as they are");

static void lay_out_kept(Feed *feed, Arena *arena) {
    int64_t count = feed->slots * (int64_t)feed->model->decoder.layers;
    int64_t cuts = kept_ranks(feed->model->parallel.mesh) + 1;
    feed->kept = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, count * (int64_t)sizeof(KeptTokens));
    int64_t *all =
        arena_take(arena, MEMORY_HOST, PURPOSE_DATA, count * cuts * (int64_t)sizeof(int64_t));
    for (int64_t i = 0; feed->kept && all && i < count; i++)
        feed->kept[i] = (KeptTokens){.cuts = all + i * cuts};
}

/* Each slot starts on 256 bytes, as a buffer of its own would: cuDNN reads the documents' ends, and
 * takes only aligned addresses. */
void feed_lay_out(Feed *feed, BatchFormat format, ShardedModel *model, int slots, Arena *arena) {
    int64_t elements = batch_elements(&format, model->settings.seq_len) +
                       TOKEN_PICK_ARRAYS * sharded_model_tokens(model);
    if (model_is_encoder(model->config))
        elements += ENCODER_FIELD_ARRAYS * sharded_model_tokens(model);
    *feed = (Feed){.format = format,
                   .model = model,
                   .slots = slots,
                   .capacity =
                       round_up(elements, FIELD_ALIGNMENT) + kept_fields_capacity(model, &format)};
    int64_t bytes = feed->capacity * (int64_t)sizeof(int32_t);
    feed->fields = arena_take(arena, MEMORY_DEVICE, PURPOSE_DATA, slots * bytes);
    feed->batches = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, slots * (int64_t)sizeof(FedBatch));
    for (int i = 0; i < FEED_SLOTS; i++) {
        feed->staged[i] = arena_take(arena, MEMORY_HOST, PURPOSE_DATA, bytes);
        feed->uploaded[i] = arena_event(arena, false);
    }
    if (model->settings.dropping.fewest)
        lay_out_kept(feed, arena);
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

static KeptTokens *kept_of(const Feed *feed, int64_t micro_batch) {
    return feed->kept + micro_batch % feed->slots * feed->model->decoder.layers;
}

/* The kept tokens' fields follow all others, and `elements` grows by them. Gives the length of
 * their rows, or 0 if none are dropped. */
static int64_t add_kept_fields(const Feed *feed, int32_t *fields, int64_t micro_batch,
                               Dropping dropping, int64_t *elements) {
    FedBatch *fed = batch_of(feed, micro_batch);
    MicroBatch batch = {0};
    bind(feed, fields, &fed->loaded, &batch);
    int64_t length = kept_fields_length(feed->model, &feed->format, &batch, dropping.kept);
    fed->kept = length ? dropping.kept : 0;
    if (!length)
        return 0;
    /* They lie at one place whether or not there is a pick, so that graphs are replayed. */
    int64_t first = round_up(max64(*elements, encoder_offset(feed, &fed->loaded)), FIELD_ALIGNMENT);
    FieldPlace place = {fields + first, fields_of(feed, micro_batch) + first};
    *elements = first + kept_fields_make(feed->model, &batch, dropping, length, place,
                                         kept_of(feed, micro_batch));
    return length;
}

Status feed_load(Feed *feed, Loader *loader, int64_t micro_batch, Dropping dropping) {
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
    int64_t kept_length = add_kept_fields(feed, staged, micro_batch, dropping, &elements);
    TRY(sharded_model_set_lengths(feed->model, (RowLengths){fed->loaded.seq_len, kept_length}));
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

int64_t feed_step_tokens(const Feed *feed, int64_t step, StepSize size, int64_t kept) {
    const BatchCounts *counts = feed->counts ? &feed->staged_counts[step % COUNT_SLOTS] : NULL;
    int64_t all = counts ? (int64_t)counts->tokens : size.samples * size.seq_len;
    int64_t inner = counts ? (int64_t)counts->kept : size.samples * kept;
    int64_t layers = feed->model->decoder.layers;
    return (2 * all + (layers - 2) * inner) / layers;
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
    if (batch_of(feed, micro_batch)->kept && !batch.forward_only)
        batch.kept = kept_of(feed, micro_batch);
    pass_begin(pass, &batch);
}

static double document_flops(const TokenFlops *flops, int64_t length) {
    return (double)length * token_flops_in_blocks(flops, length);
}

/* In a row of several documents, each is taken to keep its share. */
static double saved_flops(const Feed *feed, const TokenFlops *inner, int64_t kept, int64_t length) {
    int64_t row = feed->last.seq_len;
    int64_t left = feed->format.documents ? min64(length, kept) : (length * kept + row / 2) / row;
    return document_flops(inner, length) - document_flops(inner, left);
}

double feed_flops(const Feed *feed, int64_t micro_batch, const TokenFlops *flops,
                  const TokenFlops *inner) {
    int64_t kept = batch_of(feed, micro_batch)->kept;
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
            sum += document_flops(flops, end - start) -
                   (kept ? saved_flops(feed, inner, kept, end - start) : 0);
        }
    }
    return sum;
}
