#include "engine/train/executor.h"

#include <assert.h>

#include "kernels/span.h"

static Turn turn_of(const Action *action) {
    if (!action)
        return NO_TURN;
    return (Turn){
        .chunk = action->chunk, .pass = action->pass, .backward = action->kind == ACTION_BACKWARD};
}

static const Action *next_forward(const Actions *actions, const Action *action) {
    do
        action = actions_next_compute(actions, action - actions->items);
    while (action && action->kind != ACTION_FORWARD);
    return action;
}

/* A pipeline's passes take turns, so there a profile says whose each one is. */
static int begin_task_spans(const Trainer *trainer, const Action *action) {
    Device *device = trainer->model.device;
    const Strategy *strategy = &trainer->config.strategy;
    if (strategy->pipeline > 1)
        span_begin_numbered(device, "micro-batch", action->micro_batch);
    if (strategy->chunks > 1)
        span_begin_numbered(device, "chunk", action->chunk);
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
    bool is_accompanied =
        trainer->companion.model && (!step->forward_only || trainer->config.companion.evaluates);
    Task task = {
        .action = action,
        .stage = sharded_model_stage(&trainer->model, action->chunk),
        .pass = sharded_model_begin_turn(&trainer->model, turn_of(action), turn_of(next)),
        .companion = is_accompanied ? companion_pass(&trainer->companion, action->pass) : NULL,
        .kept = &trainer->in_flight[action->pass],
        .adjoins = is_forward ? actions_continue(action, next) : actions_continue(last, action)};
    /* No earlier pass has prefetched these weights, and they can come while the pipeline fills. */
    if (action->reads != NO_SLOT && !last)
        sharded_model_gather(&trainer->model, task.stage.first, TOWARD_HEAD);
    if (action->reads != NO_SLOT)
        task.received = stage_link_open(&trainer->link, action->reads);

    int spans = begin_task_spans(trainer, action);
    if (is_accompanied && is_forward) {
        companion_begin_turn(&trainer->companion, turn_of(action),
                             turn_of(next_forward(actions, action)));
        step_companion_forward(trainer, step, &task);
        sharded_model_begin_turn(&trainer->model, turn_of(action), turn_of(next));
    }
    (is_forward ? step_forward : step_backward)(trainer, step, &task);
    while (spans-- > 0)
        span_end(trainer->model.device);

    if (action->reads != NO_SLOT)
        stage_link_close(&trainer->link, action->reads);
    if (action->writes != NO_SLOT)
        stage_link_close(&trainer->link, action->writes);
}

static void transfer(const Trainer *trainer, const Action *action) {
    bool sending = action->kind == ACTION_SEND, back = action->direction == DIRECTION_BACKWARD;
    int own = stages_index(&trainer->model.settings.stages, trainer->mesh.place[AXIS_PIPELINE],
                           action->chunk);
    stage_link_transfer(&trainer->link,
                        (Message){.group = back ? GROUP_BACKWARD : GROUP_FORWARD,
                                  .sending = sending,
                                  .buffer = sending ? action->reads : action->writes,
                                  .bytes = trainer_message_bytes(
                                      trainer, own + (sending != back), back,
                                      feed_length(&trainer->feed, action->micro_batch))});
}

/* The first micro-batch begins ahead of the step's transfers on every rank, so its sums
 * over all ranks have the same place among those on each. */
static Status load(Trainer *trainer, const Step *step, int64_t micro_batch) {
    TRY(feed_load(&trainer->feed, step->loader, micro_batch,
                  step_dropping(trainer, step, micro_batch)));
    if (step->forward_only)
        return OK;
    if (micro_batch == 0) {
        feed_begin_step(&trainer->feed, step->number);
        balance_begin_step(&trainer->balance, &trainer->feed, step->size,
                           trainer->config.objective);
        trainer->step_flops = 0;
    }
    int sharing_ranks = trainer->config.ranks / trainer_data_ranks(&trainer->config);
    trainer->step_flops +=
        feed_flops(&trainer->feed, micro_batch, &trainer->token_flops, &trainer->inner_flops) /
        sharing_ranks;
    if (trainer->companion.model)
        trainer->step_flops +=
            feed_flops(&trainer->feed, micro_batch, &trainer->companion_flops, &(TokenFlops){0}) /
            sharing_ranks;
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
        if (actions_skip(actions, index))
            continue;
        if (action->begins) {
            TRY(hooks->before_micro_batch(hooks->context, first + action->micro_batch, stopped));
            if (*stopped) {
                actions->micro_batches = action->micro_batch;
                continue;
            }
            TRY(load(trainer, step, action->micro_batch));
        }
        if (action->kind == ACTION_SEND || action->kind == ACTION_RECEIVE)
            transfer(trainer, action);
        else
            compute(trainer, step, actions, index);
    }
    return OK;
}

Status executor_train(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped) {
    assert(step->size.samples <= trainer->config.global_batch); /* which the list was made for */
    *stopped = false;
    TRY(execute(trainer, step, &trainer->actions, 0, hooks, stopped));
    if (*stopped) {
        if (trainer->actions.micro_batches > 0) /* it has begun */
            timeline_end_step(&trainer->timeline);
        return OK;
    }
    stage_link_wait_for_all(&trainer->link);
    TRY(hooks->before_update(hooks->context));
    step_update(trainer, step);
    return OK;
}

Status executor_evaluate(Trainer *trainer, const Step *step, const StepHooks *hooks,
                         bool *stopped) {
    int64_t count = trainer_micro_batches(trainer, step->size.samples);
    int64_t round = trainer->evaluation.pipeline.micro_batches;
    *stopped = false;
    for (int64_t first = 0; first < count && !*stopped; first += round)
        TRY(execute(trainer, step, &trainer->evaluation, first, hooks, stopped));
    return OK;
}
