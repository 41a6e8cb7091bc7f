/* The passes over the model. Training only queues work: its one wait is for a free staging slot. */
#include "engine/train/trainer.h"

_Static_assert((int)NO_TARGET == (int)TARGET_MASKED,
               "the loader's targets go to the loss as they are");

static double nominal_targets(StepSize size) {
    return (double)size.samples * (double)size.seq_len;
}

LoaderSettings trainer_loader_settings(const Trainer *trainer, const Phase *phase,
                                       int64_t first_step, int64_t last_step) {
    return (LoaderSettings){.phase = phase,
                            .first_step = first_step,
                            .last_step = last_step,
                            .rows = trainer->options->micro_batch,
                            .rank = mesh_data_rank(&trainer->mesh),
                            .ranks = mesh_data_ranks(&trainer->mesh),
                            .timeout = trainer->options->timeout};
}

int64_t trainer_micro_batches(const Trainer *trainer, StepSize size) {
    return divide_up(size.samples, trainer->options->micro_batch * mesh_data_ranks(&trainer->mesh));
}

/* Purpose −1 is dropout's, 0 is the update's, and each micro-batch has the next. */
static uint64_t step_key(const Options *options, int64_t step, int64_t purpose) {
    return random_key(random_key(~(uint64_t)options->seed, (uint64_t)step), (uint64_t)purpose);
}

/* `batch` has all but the tokens. */
static Status feed(Trainer *trainer, Loader *loader, MicroBatch batch) {
    const Options *options = trainer->options;
    Device *device = trainer->arena.device;
    int64_t slot = trainer->fed++ % FEED_SLOTS;
    TRY(device_wait_event(device, trainer->uploaded[slot]));
    span_begin(device, COST_DATA, "data");
    TRY(loader_next(loader, trainer->staged[slot], &batch.seq_len));
    TRY(decoder_set_length(&trainer->decoder, batch.seq_len));
    int64_t tokens = options->micro_batch * batch.seq_len;
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_DEVICE, trainer->batch, trainer->staged[slot], LOADER_ARRAYS * tokens * 4});
    device->backend->record(device, STREAM_COMPUTE, trainer->uploaded[slot]);
    span_end(device);
    batch.rows = options->micro_batch;
    batch.inputs = trainer->batch + LOADER_INPUTS * tokens;
    batch.targets = trainer->batch + LOADER_TARGETS * tokens;
    batch.order = trainer->batch + LOADER_ORDER * tokens;
    batch.documents =
        (Documents){trainer->batch + LOADER_STARTS * tokens, trainer->batch + LOADER_ENDS * tokens};
    decoder_begin(&trainer->decoder, &batch);
    return OK;
}

static void begin_block(Device *device, int layer) {
    span_begin_at(device, STREAM_COMPUTE, (WorkSpan){COST_UNSAID, "block", layer});
}

/* Runs everything before the head, and gives the head's weights. */
static HeadUnits forward(Trainer *trainer) {
    Decoder *decoder = &trainer->decoder;
    Gatherer *gatherer = &trainer->gatherer;
    int layers = (int)decoder->config->layers;
    span_begin(decoder->device, COST_FORWARD, "forward");
    const void *embedding = gatherer_get(gatherer, 0, 1);
    embedding_forward(decoder, embedding);
    for (int layer = 0; layer < layers; layer++) {
        const void *weights = gatherer_get(gatherer, layer + 1, 1);
        begin_block(decoder->device, layer);
        block_forward(decoder, layer, weights);
        span_end(decoder->device);
    }
    const void *head = gatherer_get(gatherer, layers + 1, 0);
    span_end(decoder->device);
    return (HeadUnits){.weights = head, .matrix_weights = decoder->config->tied ? embedding : head};
}

Status trainer_micro_batch(Trainer *trainer, Loader *loader, int64_t step, StepSize size,
                           int64_t index) {
    Decoder *decoder = &trainer->decoder;
    Gatherer *gatherer = &trainer->gatherer;
    Reducer *reducer = &trainer->reducer;
    int layers = (int)decoder->config->layers, head = layers + 1;
    int64_t data_ranks = mesh_data_ranks(&trainer->mesh);
    int64_t rows_before = index * trainer->options->micro_batch * data_ranks;
    TRY(feed(trainer, loader,
             (MicroBatch){.loss_scale = (float)(1 / nominal_targets(size)),
                          .z_loss = (float)trainer->options->z_loss,
                          .totals = trainer->optimizer.totals,
                          .mask_key = step_key(trainer->options, step, -1),
                          .first_sequence = rows_before + mesh_data_rank(&trainer->mesh),
                          .sequence_step = data_ranks}));
    reducer_begin_micro_batch(reducer, index == 0,
                              index == trainer_micro_batches(trainer, size) - 1,
                              step_key(trainer->options, step, index + 1));

    HeadUnits units = forward(trainer);
    span_begin(decoder->device, COST_BACKWARD, "backward");
    units.gradients = reducer_open(reducer, head);
    GradientTarget d_embedding = reducer_open(reducer, 0);
    units.matrix_gradients = decoder->config->tied ? d_embedding : units.gradients;
    head_forward_backward(decoder, &units);
    reducer_close(reducer, head);

    for (int layer = layers - 1; layer >= 0; layer--) {
        const void *weights = gatherer_get(gatherer, layer + 1, -1);
        begin_block(decoder->device, layer);
        block_backward(decoder, layer, weights, reducer_open(reducer, layer + 1));
        span_end(decoder->device);
        reducer_close(reducer, layer + 1);
    }
    embedding_backward(decoder, d_embedding);
    reducer_close(reducer, 0);
    span_end(decoder->device);
    return OK;
}

void trainer_update(Trainer *trainer, int64_t step, StepSize size, double lr) {
    const Options *options = trainer->options;
    Device *device = trainer->arena.device;
    span_begin(device, COST_OPTIMIZER, "optimizer");
    statistics_begin(&trainer->statistics);
    reducer_finish(&trainer->reducer);
    optimizer_step(&trainer->optimizer, &(Update){.lr = lr,
                                                  .beta1 = options->beta1,
                                                  .beta2 = options->beta2,
                                                  .epsilon = options->eps,
                                                  .rules = trainer->rules,
                                                  .spike_factor = options->skip_spikes,
                                                  .clip = options->grad_clip,
                                                  .nominal_targets = nominal_targets(size),
                                                  .key = step_key(options, step, 0),
                                                  .statistics = &trainer->statistics});
    statistics_end(&trainer->statistics, step);
    gatherer_invalidate(&trainer->gatherer);
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_HOST, &trainer->results[step % RESULT_SLOTS],
                                  trainer->optimizer.step_state, sizeof(StepState)});
    span_end(device);
    timeline_end_step(&trainer->timeline);
    device->backend->record(device, STREAM_COMPUTE, trainer_step_end(trainer, step));
}

void trainer_score_begin(Trainer *trainer) {
    Device *device = trainer->arena.device;
    device->backend->zero(device, STREAM_COMPUTE, trainer->score, sizeof(StepTotals));
}

Status trainer_score_micro_batch(Trainer *trainer, Loader *loader, bool document_mask) {
    TRY(feed(trainer, loader,
             (MicroBatch){
                 .document_mask = document_mask, .totals = trainer->score, .forward_only = true}));
    HeadUnits units = forward(trainer);
    head_score(&trainer->decoder, &units);
    return OK;
}

Status trainer_score_end(Trainer *trainer, StepTotals *totals) {
    Device *device = trainer->arena.device;
    Collective *world = trainer->mesh.groups[GROUP_WORLD];
    if (world)
        collective_all_reduce(world, DTYPE_F64, sizeof(StepTotals) / sizeof(double),
                              trainer->score);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_HOST, trainer->score_result, trainer->score, sizeof(StepTotals)});
    TRY(device_wait_stream(device, STREAM_COMPUTE));
    *totals = *trainer->score_result;
    gatherer_invalidate(&trainer->gatherer); /* so that every step sends what was planned */
    return OK;
}

Event *trainer_step_end(const Trainer *trainer, int64_t step) {
    return trainer->step_ended[step % (RESULT_SLOTS + 1)];
}

const StepState *trainer_result(const Trainer *trainer, int64_t step) {
    return &trainer->results[step % RESULT_SLOTS];
}
