/* The training step, top to bottom: forward, backward, the update, and the executor that runs them
 * in the order of a list of actions.
 *
 * As in FSDP (ZeRO-3), a unit's weights are all-gathered just before it runs, while the next units'
 * are prefetched, and its gradients are reduce-scattered just after.
 */
#include "engine/train/step.h"

#include "kernels/span.h"

/* What a step draws random numbers for. Each micro-batch has a key after the last of these. */
enum { KEY_DROPOUT = -1, KEY_UPDATE = 0, KEY_FIRST_MICRO_BATCH = 1 };

static uint64_t step_key(const Trainer *trainer, const Step *step, int64_t purpose) {
    return random_key(random_key(~trainer->config.seed, (uint64_t)step->number), (uint64_t)purpose);
}

static void begin_block_span(Device *device, int layer) {
    span_begin_at(device, STREAM_COMPUTE, (WorkSpan){COST_UNSAID, "block", layer});
}

/* Row r of the global batch is on data rank r modulo their number. Dropout goes by that place. */
static Status load(Trainer *trainer, const Step *step, int64_t micro_batch, Pass *pass) {
    int64_t data_ranks = mesh_data_ranks(&trainer->mesh);
    int64_t rows_before = micro_batch * trainer->config.strategy.micro_batch * data_ranks;
    MicroBatch batch = {.mask_key = step_key(trainer, step, KEY_DROPOUT),
                        .first_sequence = rows_before + mesh_data_rank(&trainer->mesh),
                        .sequence_step = data_ranks,
                        .routers = balance_account(&trainer->balance)};
    TRY(feed_next(&trainer->feed, step->loader, pass, batch, trainer->config.document_mask));
    if (micro_batch == 0)
        balance_begin_step(&trainer->balance, &trainer->feed, step->size);
    return OK;
}

HeadInput step_forward(ShardedModel *model, const Pass *pass) {
    const Decoder *decoder = &model->decoder;
    span_begin(pass->device, COST_FORWARD, "forward");
    Params embedding = sharded_model_gather(model, EMBEDDING_UNIT, TOWARD_HEAD);
    Hidden hidden = embedding_forward(&decoder->embedding, &embedding, pass);

    for (int layer = 0; layer < decoder->layers; layer++) {
        Params block = sharded_model_gather(model, block_unit(layer), TOWARD_HEAD);
        begin_block_span(pass->device, layer);
        hidden = block_forward(&decoder->blocks[layer], &block, pass, hidden);
        span_end(pass->device);
    }

    Params head = sharded_model_gather(model, head_unit(&model->table), NO_PREFETCH);
    span_end(pass->device);
    return (HeadInput){hidden, {.own = head, .embedding = embedding}};
}

/* The head runs forward and backward at once. Gives the gradient of its input. */
static void *loss_and_gradient(Trainer *trainer, const Step *step, const Pass *pass,
                               const HeadInput *input) {
    const TrainerConfig *config = &trainer->config;
    return config->objective->train(&(ObjectiveInput){.decoder = &trainer->model.decoder,
                                                      .params = &input->params,
                                                      .pass = pass,
                                                      .fields = feed_fields(&trainer->feed, pass),
                                                      .hidden = input->hidden,
                                                      .totals = trainer->updater.totals},
                                    &config->loss,
                                    (float)(1 / config->objective->nominal_count(step->size)));
}

/* It ends at the lowest unit that trains. With `resident`, the last block's activations are still
 * in the buffers that blocks share. */
static void backward(Trainer *trainer, const Step *step, const Pass *pass, HeadInput input,
                     Accumulation accumulation, bool resident) {
    ShardedModel *model = &trainer->model;
    const Decoder *decoder = &model->decoder;
    span_begin(pass->device, COST_BACKWARD, "backward");

    /* The embedding's gradients are opened now, because a tied head writes them first. */
    sharded_model_open_gradients(model, head_unit(&model->table), accumulation, &input.params.own);
    sharded_model_open_gradients(model, EMBEDDING_UNIT, accumulation, &input.params.embedding);
    void *d_hidden = loss_and_gradient(trainer, step, pass, &input);
    sharded_model_reduce_gradients(model, head_unit(&model->table), accumulation);

    for (int layer = decoder->layers - 1; layer >= sharded_model_lowest_layer(model); layer--) {
        bool is_there = resident && layer == decoder->layers - 1;
        Recompute recompute = is_there ? RECOMPUTE_NONE : model->settings.recompute;
        Params block = sharded_model_gather(model, block_unit(layer), TOWARD_EMBEDDING);
        begin_block_span(pass->device, layer);
        sharded_model_open_gradients(model, block_unit(layer), accumulation, &block);
        d_hidden = block_backward(&decoder->blocks[layer], &block, pass, recompute, d_hidden);
        span_end(pass->device);
        sharded_model_reduce_gradients(model, block_unit(layer), accumulation);
    }

    if (model->lowest_trained == EMBEDDING_UNIT)
        embedding_backward(&decoder->embedding, &input.params.embedding, pass, d_hidden);
    sharded_model_reduce_gradients(model, EMBEDDING_UNIT, accumulation);
    span_end(pass->device);
}

/* The norm, the clipping factor and the decision to skip stay on the device, and the step's result
 * follows them down, so the host never waits here. */
static void update(Trainer *trainer, const Step *step) {
    Device *device = trainer->model.device;
    span_begin(device, COST_OPTIMIZER, "optimizer");
    statistics_begin(&trainer->statistics);
    sharded_model_finish_gradients(&trainer->model);
    updater_clip(&trainer->updater, trainer->config.objective->nominal_count(step->size));
    updater_apply(&trainer->updater, step->lr, step_key(trainer, step, KEY_UPDATE));
    statistics_end(&trainer->statistics, step->number);
    balance_end_step(&trainer->balance, step->number);
    sharded_model_reshard(&trainer->model);

    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_HOST, trainer_result(trainer, step->number),
                                  trainer->updater.step_state, sizeof(StepState)});
    span_end(device);
    timeline_end_step(&trainer->timeline);
    device->backend->record(device, STREAM_COMPUTE, trainer_step_end(trainer, step->number));
}

static Status execute(Trainer *trainer, const Step *step, const Actions *actions, int64_t index) {
    const Action *action = &actions->items[index];
    int64_t micro_batch = action->micro_batch, slot = action->pass;
    Pass *pass = &trainer->model.passes[slot];
    HeadInput *input = &trainer->in_flight[slot];

    switch (actions->items[index].kind) {
    case ACTION_FORWARD:
        TRY(load(trainer, step, micro_batch, pass));
        *input = step_forward(&trainer->model, pass);
        if (!actions_continue(action, actions_next_compute(actions, index)))
            input->hidden = hidden_add(pass, input->hidden, pass->output);
        break;
    case ACTION_BACKWARD: {
        Accumulation accumulation = {
            .first = micro_batch == 0,
            .last = micro_batch == trainer_micro_batches(trainer, step->size.samples) - 1,
            .key = step_key(trainer, step, KEY_FIRST_MICRO_BATCH + micro_batch)};
        backward(trainer, step, pass, *input, accumulation,
                 actions_continue(actions_last_compute(actions, index), action));
        break;
    }
    case ACTION_SEND:
    case ACTION_RECEIVE: break;
    }
    return OK;
}

Status step_run(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped) {
    Actions *actions = &trainer->actions;
    actions->micro_batches = trainer_micro_batches(trainer, step->size.samples);
    *stopped = false;

    for (int64_t index = 0; index < actions->count; index++) {
        Action action = actions->items[index];
        if (actions_skip(actions, index))
            continue;
        if (action.begins && hooks->before_micro_batch)
            TRY(hooks->before_micro_batch(hooks->context, action.micro_batch, stopped));
        if (*stopped)
            return OK;
        TRY(execute(trainer, step, actions, index));
    }

    if (hooks->before_update)
        TRY(hooks->before_update(hooks->context));
    update(trainer, step);
    return OK;
}
