/* The training step, top to bottom: forward, backward, the update, and the executor that runs them
 * in the order of a list of actions.
 *
 * A rank runs one stage at a time, which without a pipeline is the whole model. A stage starts from
 * the embedding or from a message, and ends at the head or in a message. As in FSDP (ZeRO-3), a
 * unit's weights are all-gathered just before it runs, while the next units' are prefetched, and
 * its gradients are reduce-scattered just after.
 */
#include "engine/train/step.h"

#include "kernels/span.h"
#include "models/cut.h"

/* What a step draws random numbers for. Each micro-batch has a key after the last of these. */
enum { KEY_DROPOUT = -1, KEY_UPDATE = 0, KEY_FIRST_MICRO_BATCH = 1 };

static uint64_t step_key(const Trainer *trainer, const Step *step, int64_t purpose) {
    return random_key(random_key(~trainer->config.seed, (uint64_t)step->number), (uint64_t)purpose);
}

static void begin_numbered_span(Device *device, const char *name, int64_t index) {
    span_begin_at(device, STREAM_COMPUTE, (WorkSpan){COST_UNSAID, name, index});
}

/* One FORWARD or BACKWARD of the list. */
typedef struct {
    const Action *action;
    Stage stage;
    Pass *pass;
    HeadInput *kept; /* from its forward pass to its backward pass */
    void *received;  /* its message; NULL where it starts from an end of the model */
    bool adjoins;    /* no other pass runs between this stage's forward and backward passes */
} Task;

/* Row r of the global batch is on data rank r modulo their number. Dropout goes by that place. */
static MicroBatch describe(const Trainer *trainer, const Step *step, int64_t micro_batch) {
    if (step->forward_only)
        return (MicroBatch){.forward_only = true};
    int64_t data_ranks = mesh_data_ranks(&trainer->mesh);
    int64_t rows_before = micro_batch * trainer->config.strategy.micro_batch * data_ranks;
    return (MicroBatch){.mask_key = step_key(trainer, step, KEY_DROPOUT),
                        .first_sequence = rows_before + mesh_data_rank(&trainer->mesh),
                        .sequence_step = data_ranks,
                        .routers = balance_account(&trainer->balance)};
}

/* It keeps the embedding's weights for a tied head and for the backward pass. */
static Hidden embed(ShardedModel *model, const Pass *pass, Params *embedding) {
    *embedding = sharded_model_gather(model, EMBEDDING_UNIT, TOWARD_HEAD);
    return embedding_forward(&model->decoder.embedding, embedding, pass);
}

static Hidden forward_blocks(ShardedModel *model, Stage stage, const Pass *pass, Hidden hidden) {
    const Decoder *decoder = &model->decoder;
    int layer = (int)max64(stage.first - block_unit(0), 0);
    for (; layer < decoder->layers && block_unit(layer) < stage.end; layer++) {
        Params block = sharded_model_gather(model, block_unit(layer), TOWARD_HEAD);
        begin_numbered_span(pass->device, "block", layer);
        hidden = block_forward(&decoder->blocks[layer], &block, pass, hidden);
        span_end(pass->device);
    }
    return hidden;
}

HeadInput step_forward(ShardedModel *model, const Pass *pass) {
    HeadInput input;
    Hidden embedded = embed(model, pass, &input.params.embedding);
    input.hidden = forward_blocks(model, sharded_model_stage(model, 0), pass, embedded);
    input.params.own = sharded_model_gather(model, head_unit(&model->table), NO_PREFETCH);
    return input;
}

static ObjectiveInput objective_input(const Trainer *trainer, const Task *task,
                                      StepTotals *totals) {
    return (ObjectiveInput){.decoder = &trainer->model.decoder,
                            .params = &task->kept->params,
                            .pass = task->pass,
                            .fields = feed_fields(&trainer->feed, task->action->micro_batch),
                            .hidden = task->kept->hidden,
                            .totals = totals};
}

/* In training it stops short of the head, which runs in the backward pass. */
static void forward(Trainer *trainer, const Step *step, const Task *task) {
    ShardedModel *model = &trainer->model;
    const Action *action = task->action;
    Pass *pass = task->pass;
    feed_begin_pass(&trainer->feed, action->micro_batch, pass,
                    describe(trainer, step, action->micro_batch), step->document_mask);
    Hidden hidden = task->received
                        ? cut_unpack_forward(model, task->stage.first, pass, task->received)
                        : embed(model, pass, &task->kept->params.embedding);
    hidden = forward_blocks(model, task->stage, pass, hidden);

    if (action->writes != NO_SLOT) {
        cut_pack_forward(model, task->stage.end, pass, hidden,
                         stage_link_open(&trainer->link, action->writes));
        return;
    }
    if (!step->forward_only && !task->adjoins) /* another pass will use the shared buffers */
        hidden = hidden_add(pass, hidden, pass->output);
    task->kept->hidden = hidden;
    task->kept->params.own = sharded_model_gather(model, head_unit(&model->table), NO_PREFETCH);
    if (step->forward_only) {
        ObjectiveInput input = objective_input(trainer, task, trainer->score);
        trainer->config.objective->evaluate(&input);
    }
}

/* The head runs forward and backward at once. Gives the gradient of its input. */
static void *loss_and_gradient(Trainer *trainer, const Step *step, const Task *task,
                               Accumulation accumulation) {
    const TrainerConfig *config = &trainer->config;
    ShardedModel *model = &trainer->model;
    ObjectiveInput input = objective_input(trainer, task, trainer->updater.totals);
    sharded_model_open_gradients(model, head_unit(&model->table), accumulation,
                                 &task->kept->params.own);
    void *d_hidden = config->objective->train(
        &input, &config->loss, (float)(1 / config->objective->nominal_count(step->size)));
    sharded_model_reduce_gradients(model, head_unit(&model->table), accumulation);
    return d_hidden;
}

/* It ends at the lowest unit that trains. If the forward pass adjoins, the last block's activations
 * are still in the buffers that blocks share. */
static void *backward_blocks(ShardedModel *model, const Task *task, Accumulation accumulation,
                             void *d_hidden) {
    const Pass *pass = task->pass;
    LayerRange layers = sharded_model_backward_layers(model, task->action->chunk);
    int last = layers.first + layers.count - 1;
    for (int layer = last; layer >= layers.first; layer--) {
        bool is_there = task->adjoins && layer == last;
        Recompute recompute = is_there ? RECOMPUTE_NONE : model->settings.recompute;
        Params block = sharded_model_gather(model, block_unit(layer), TOWARD_EMBEDDING);
        begin_numbered_span(pass->device, "block", layer);
        sharded_model_open_gradients(model, block_unit(layer), accumulation, &block);
        d_hidden = block_backward(&model->decoder.blocks[layer], &block, pass, recompute, d_hidden);
        span_end(pass->device);
        sharded_model_reduce_gradients(model, block_unit(layer), accumulation);
    }
    return d_hidden;
}

static void backward(Trainer *trainer, const Step *step, const Task *task) {
    ShardedModel *model = &trainer->model;
    const Action *action = task->action;
    Accumulation accumulation = {
        .first = action->micro_batch == 0,
        .last = action->micro_batch == trainer_micro_batches(trainer, step->size.samples) - 1,
        .key = step_key(trainer, step, KEY_FIRST_MICRO_BATCH + action->micro_batch)};
    bool embeds = task->stage.first == EMBEDDING_UNIT;
    Params *embedding = &task->kept->params.embedding;

    if (embeds) /* opened now, because a tied head writes them first */
        sharded_model_open_gradients(model, EMBEDDING_UNIT, accumulation, embedding);
    void *d_hidden = task->received
                         ? cut_unpack_backward(model, task->stage.end, task->pass, task->received)
                         : loss_and_gradient(trainer, step, task, accumulation);
    d_hidden = backward_blocks(model, task, accumulation, d_hidden);

    if (action->writes != NO_SLOT)
        cut_pack_backward(model, task->stage.first, task->pass, d_hidden,
                          stage_link_open(&trainer->link, action->writes));
    if (embeds && model->lowest_trained == EMBEDDING_UNIT)
        embedding_backward(&model->decoder.embedding, embedding, task->pass, d_hidden);
    if (embeds)
        sharded_model_reduce_gradients(model, EMBEDDING_UNIT, accumulation);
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

static Turn turn_of(const Action *action) {
    return action ? (Turn){action->chunk, action->pass, action->kind == ACTION_BACKWARD} : NO_TURN;
}

/* A pipeline's passes take turns, so there a profile says whose each one is. */
static int begin_task_spans(const Trainer *trainer, const Action *action) {
    Device *device = trainer->model.device;
    const Strategy *strategy = &trainer->config.strategy;
    if (strategy->pipeline > 1)
        begin_numbered_span(device, "micro-batch", action->micro_batch);
    if (strategy->chunks > 1)
        begin_numbered_span(device, "chunk", action->chunk);
    if (action->kind == ACTION_FORWARD)
        span_begin(device, COST_FORWARD, "forward");
    else
        span_begin(device, COST_BACKWARD, "backward");
    return 1 + (strategy->pipeline > 1) + (strategy->chunks > 1);
}

static void compute(Trainer *trainer, const Step *step, const Actions *actions, int64_t index) {
    const Action *action = &actions->items[index];
    const Action *last = actions_last_compute(actions, index);
    const Action *next = actions_next_compute(actions, index);
    bool is_forward = action->kind == ACTION_FORWARD;
    Task task = {.action = action,
                 .stage = sharded_model_stage(&trainer->model, action->chunk),
                 .pass = sharded_model_begin_turn(&trainer->model, turn_of(action), turn_of(next)),
                 .kept = &trainer->in_flight[action->pass],
                 .adjoins =
                     is_forward ? actions_continue(action, next) : actions_continue(last, action)};
    /* No earlier pass has prefetched these weights, and they can come while the pipeline fills. */
    if (action->reads != NO_SLOT && !last)
        sharded_model_gather(&trainer->model, task.stage.first, TOWARD_HEAD);
    if (action->reads != NO_SLOT)
        task.received = stage_link_open(&trainer->link, action->reads);

    int spans = begin_task_spans(trainer, action);
    (is_forward ? forward : backward)(trainer, step, &task);
    while (spans-- > 0)
        span_end(trainer->model.device);

    if (action->reads != NO_SLOT)
        stage_link_close(&trainer->link, action->reads);
    if (action->writes != NO_SLOT)
        stage_link_close(&trainer->link, action->writes);
}

static void transfer(const Trainer *trainer, const Action *action) {
    bool sending = action->kind == ACTION_SEND, back = action->direction == DIRECTION_BACKWARD;
    Stage stage = sharded_model_stage(&trainer->model, action->chunk);
    int cut = sending == back ? stage.first : stage.end;
    stage_link_transfer(
        &trainer->link,
        (Message){.group = back ? GROUP_BACKWARD : GROUP_FORWARD,
                  .sending = sending,
                  .buffer = sending ? action->reads : action->writes,
                  .bytes = cut_bytes(&trainer->model, cut, back, trainer->feed.seq_len)});
}

/* The first micro-batch begins ahead of the step's transfers on every rank, so the routers' sum
 * over all ranks has the same place among those on each. */
static Status load(Trainer *trainer, const Step *step, int64_t micro_batch) {
    TRY(feed_load(&trainer->feed, step->loader, micro_batch));
    if (micro_batch == 0 && !step->forward_only)
        balance_begin_step(&trainer->balance, &trainer->feed, step->size);
    return OK;
}

/* Runs a list, whose micro-batches are those of the step from `first` on. After a stop, those that
 * have begun go on to their end, since other ranks wait for their messages. */
static Status execute(Trainer *trainer, const Step *step, Actions *actions, int64_t first,
                      const StepHooks *hooks, bool *stopped) {
    actions->micro_batches = trainer_micro_batches(trainer, step->size.samples) - first;
    for (int64_t index = 0; index < actions->count; index++) {
        const Action *action = &actions->items[index];
        if (actions->pipeline.ranks > 1)
            control_mark_place(trainer->control,
                               actions_places(&actions->pipeline, first) + action->place);
        if (action->begins && !actions_skip(actions, index)) {
            if (hooks->before_micro_batch)
                TRY(hooks->before_micro_batch(hooks->context, first + action->micro_batch,
                                              stopped));
            if (*stopped)
                actions->micro_batches = action->micro_batch;
            else
                TRY(load(trainer, step, action->micro_batch));
        }
        if (actions_skip(actions, index))
            continue;
        if (action->kind == ACTION_SEND || action->kind == ACTION_RECEIVE)
            transfer(trainer, action);
        else
            compute(trainer, step, actions, index);
    }
    return OK;
}

Status step_run(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped) {
    *stopped = false;
    TRY(execute(trainer, step, &trainer->actions, 0, hooks, stopped));
    if (*stopped) {
        if (trainer->actions.micro_batches > 0) /* it has begun */
            timeline_end_step(&trainer->timeline);
        return OK;
    }
    stage_link_wait_for_all(&trainer->link);
    if (hooks->before_update)
        TRY(hooks->before_update(hooks->context));
    update(trainer, step);
    return OK;
}

Status step_evaluate(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped) {
    int64_t count = trainer_micro_batches(trainer, step->size.samples);
    *stopped = false;
    for (int64_t first = 0; first < count && !*stopped; first += trainer->evaluation_round)
        TRY(execute(trainer, step, &trainer->evaluation, first, hooks, stopped));
    return OK;
}
