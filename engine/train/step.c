/* The training step, top to bottom: forward, backward and the update.
 *
 * A rank runs one stage at a time, which without a pipeline is the whole model. A stage starts from
 * the embedding or from a message, and ends at the head or in a message. As in FSDP (ZeRO-3), a
 * unit's weights are all-gathered just before it runs, while the next units' are prefetched, and
 * its gradients are reduce-scattered just after.
 */
#include "engine/train/step.h"

#include "engine/train/objectives/distillation.h"
#include "kernels/span.h"
#include "models/cut.h"
#include "models/units/block_dropping.h"

/* What a step draws random numbers for. Each micro-batch has a key after the last of these. */
enum { KEY_DROPPING = -2, KEY_DROPOUT = -1, KEY_UPDATE = 0, KEY_FIRST_MICRO_BATCH = 1 };

static uint64_t step_key(const Trainer *trainer, const Step *step, int64_t purpose) {
    return random_key(random_key(~trainer->config.seed, (uint64_t)step->number), (uint64_t)purpose);
}

/* Row r of the global batch is on data rank r modulo their number. Dropout goes by that place. */
static MicroBatch describe(const Trainer *trainer, const Step *step, int64_t micro_batch) {
    if (step->forward_only)
        return (MicroBatch){.forward_only = true};
    int64_t data_ranks = mesh_data_ranks(&trainer->mesh);
    int64_t rows_before = micro_batch * trainer->config.strategy.micro_batch * data_ranks;
    return (MicroBatch){.mask_key = step_key(trainer, step, KEY_DROPOUT),
                        .first_sequence = rows_before + mesh_data_rank(&trainer->mesh),
                        .sequence_step = data_ranks,
                        .routers = balance_account(&trainer->balance),
                        .loss_scale = updater_loss_scale(&trainer->updater)};
}

Dropping step_dropping(const Trainer *trainer, const Step *step, int64_t micro_batch) {
    if (step->forward_only || !trainer->config.dropping.from)
        return (Dropping){0};
    MicroBatch batch = describe(trainer, step, micro_batch);
    return (Dropping){trainer_kept_tokens(trainer, step->number, step->size),
                      step_key(trainer, step, KEY_DROPPING), batch.first_sequence,
                      batch.sequence_step};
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
        span_begin_numbered(pass->device, "block", layer);
        hidden = (pass->batch.kept ? dropping_block_forward
                                   : block_forward)(&decoder->blocks[layer], &block, pass, hidden);
        span_end(pass->device);
    }
    return hidden;
}

HeadInput step_forward_whole(ShardedModel *model, const Pass *pass) {
    HeadInput input;
    Hidden embedded = embed(model, pass, &input.params.embedding);
    input.hidden = forward_blocks(model, sharded_model_stage(model, 0), pass, embedded);
    input.params.own = sharded_model_gather(model, head_unit(&model->table), TOWARD_HEAD);
    return input;
}

/* Where the companion's part starts, in the message that enters a stage. */
static void *companion_part(const Trainer *trainer, int stage, const Pass *pass, void *message) {
    return (char *)message +
           companion_message(&trainer->companion, stage, pass->batch.seq_len).start;
}

void step_companion_forward(Trainer *trainer, const Step *step, const Task *task) {
    ShardedModel *model = trainer->companion.model;
    const Action *action = task->action;
    int index =
        stages_index(&model->settings.stages, trainer->mesh.place[AXIS_PIPELINE], action->chunk);
    Stage stage = sharded_model_stage(model, action->chunk);
    Pass *pass = &task->companion->pass;
    HeadInput *kept = &task->companion->kept;
    span_begin(pass->device, COST_FORWARD, trainer->config.companion.role);
    feed_begin_pass(&trainer->feed, action->micro_batch, pass,
                    (MicroBatch){.forward_only = true, .without_lora = model == &trainer->model},
                    step->document_mask);
    Hidden hidden = task->received
                        ? cut_unpack_forward(model, stage.first, pass,
                                             companion_part(trainer, index, pass, task->received))
                        : embed(model, pass, &kept->params.embedding);
    hidden = forward_blocks(model, stage, pass, hidden);
    if (action->writes != NO_SLOT) {
        void *message = stage_link_open(&trainer->link, action->writes);
        cut_pack_forward(model, stage.end, pass, hidden,
                         companion_part(trainer, index + 1, pass, message));
    } else {
        kept->hidden = hidden_add(pass, hidden, pass->output);
        kept->params.own = sharded_model_gather(model, head_unit(&model->table), TOWARD_HEAD);
    }
    span_end(pass->device);
}

static CompanionInput companion_input(const Trainer *trainer, const CompanionPass *own) {
    if (!own)
        return (CompanionInput){0};
    return (CompanionInput){&trainer->companion.model->decoder, &own->kept.params, &own->pass,
                            own->kept.hidden};
}

static ObjectiveInput objective_input(const Trainer *trainer, const Task *task,
                                      StepTotals *totals) {
    return (ObjectiveInput){.decoder = &trainer->model.decoder,
                            .params = &task->kept->params,
                            .pass = task->pass,
                            .counts = trainer->feed.counts,
                            .pick = feed_pick(&trainer->feed, task->action->micro_batch),
                            .hidden = task->kept->hidden,
                            .companion = companion_input(trainer, task->companion),
                            .totals = totals,
                            .settings = &trainer->config.loss,
                            .workspace = trainer->objective_workspace};
}

/* In training it stops short of the head, which runs in the backward pass. */
void step_forward(Trainer *trainer, const Step *step, const Task *task) {
    ShardedModel *model = &trainer->model;
    const Action *action = task->action;
    Pass *pass = task->pass;
    feed_begin_pass(&trainer->feed, action->micro_batch, pass,
                    describe(trainer, step, action->micro_batch), step->document_mask);
    sharded_model_fit_offload(model, pass);
    Hidden hidden = task->received
                        ? cut_unpack_forward(model, task->stage.first, pass, task->received)
                        : embed(model, pass, &task->kept->params.embedding);
    hidden = forward_blocks(model, task->stage, pass, hidden);

    if (action->writes != NO_SLOT) {
        cut_pack_forward(model, task->stage.end, pass, hidden,
                         stage_link_open(&trainer->link, action->writes));
        return;
    }
    /* Another pass, or the companion's head, will use the shared buffers. */
    if (task->companion || (!step->forward_only && !task->adjoins))
        hidden = hidden_add(pass, hidden, pass->output);
    task->kept->hidden = hidden;
    task->kept->params.own = sharded_model_gather(model, head_unit(&model->table), TOWARD_HEAD);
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
    void *d_hidden = distillation_train(config->objective, &input, &config->loss,
                                        (float)(1 / config->objective->nominal_count(step->size)));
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
        span_begin_numbered(pass->device, "block", layer);
        sharded_model_open_gradients(model, block_unit(layer), accumulation, &block);
        d_hidden = (pass->batch.kept ? dropping_block_backward : block_backward)(
            &model->decoder.blocks[layer], &block, pass, recompute, d_hidden);
        span_end(pass->device);
        sharded_model_reduce_gradients(model, block_unit(layer), accumulation);
    }
    return d_hidden;
}

void step_backward(Trainer *trainer, const Step *step, const Task *task) {
    ShardedModel *model = &trainer->model;
    const Action *action = task->action;
    Accumulation accumulation = {
        .first = action->micro_batch == 0,
        .last = action->micro_batch == trainer_micro_batches(trainer, step->size.samples) - 1,
        .key = step_key(trainer, step, KEY_FIRST_MICRO_BATCH + action->micro_batch),
        .earlier = action->micro_batch};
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
void step_update(Trainer *trainer, const Step *step) {
    Device *device = trainer->model.device;
    span_begin(device, COST_OPTIMIZER, "optimizer");
    statistics_begin(&trainer->statistics);
    sharded_model_finish_gradients(&trainer->model);
    updater_clip(&trainer->updater, trainer->config.objective->nominal_count(step->size),
                 distillation_named_sums(trainer->config.objective, &trainer->config.loss));
    updater_apply(&trainer->updater, step->lr, step_key(trainer, step, KEY_UPDATE));
    sharded_model_renew_weights(&trainer->model);
    statistics_end(&trainer->statistics, step->number);
    balance_end_step(&trainer->balance, step->number);
    sharded_model_reshard(&trainer->model);
    companion_reshard(&trainer->companion);

    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_HOST, trainer_result(trainer, step->number),
                                  trainer->updater.step_state, sizeof(StepState)});
    span_end(device);
    timeline_end_step(&trainer->timeline);
    device->backend->record(device, STREAM_COMPUTE, trainer_step_end(trainer, step->number));
}
