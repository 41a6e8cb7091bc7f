#include "engine/plan/time/stage_time.h"

#include "models/cut.h"

void stage_time_lay_out(Trainer *trainer, const TrainerConfig *config) {
    TrainerConfig whole = *config;
    whole.ranks = trainer_stage_ranks(config);
    whole.strategy.pipeline = whole.strategy.chunks = 1;
    whole.companion = (CompanionConfig){0};
    whole.strategy.save_mode = SAVE_OFF;
    whole.global_batch = config->strategy.micro_batch;
    trainer_lay_out(trainer, &whole, 0, NULL);
    /* A pipeline that gathers once also reduces once. */
    ShardedModel *model = &trainer->model;
    for (int i = 0; i < model->group_count && config->strategy.pipeline > 1; i++)
        model->groups[i].reducer.once = !model->settings.groups[i].gather.reshard;
}

/* Sums over a stage's units. */
typedef struct {
    UnitTime work;
    StateTime state;
    double regather_backward;
    double first_gather; /* up to its first block, which nothing can run beside */
    double last_reduce;  /* likewise, from its lowest block that trains down */
    int blocks, backward_blocks;
} Sums;

static void add_state(StateTime *sum, const StateTime *more) {
    sum->gather += more->gather;
    sum->regather += more->regather;
    seconds_add(&sum->reduce, more->reduce);
    sum->finish += more->finish;
    seconds_add(&sum->update, more->update);
}

/* The last block of the last stage goes backward straight after its forward pass. */
static Sums sum_units(const Prices *prices, const ShardedModel *model, Stage stage,
                      int64_t micro_batches) {
    Sums sums = {0};
    for (int unit = stage.first; unit < stage.end; unit++) {
        UnitTime work = unit_time(prices, model, unit);
        StateTime state = state_time(prices, model, unit, micro_batches);
        bool is_block = is_block_unit(&model->table, unit);
        bool is_resident = unit + 2 == stage.end && stage.end == model->table.units;
        seconds_add(&sums.work.forward, work.forward);
        seconds_add(&sums.work.backward, work.backward);
        seconds_add(&sums.work.backward, is_resident ? (Seconds){0} : work.again);
        add_state(&sums.state, &state);
        sums.first_gather += sums.blocks ? 0 : state.gather;
        sums.blocks += is_block;
        if (unit < model->lowest_trained)
            continue;
        sums.regather_backward += state.regather;
        sums.last_reduce += sums.backward_blocks ? 0 : state.reduce.traffic + state.finish;
        sums.last_reduce += sums.backward_blocks == 1 ? state.late : 0;
        sums.backward_blocks += is_block;
    }
    return sums;
}

/* The share of `blocks` that is left beyond the `kept` ones. */
static double share_beyond(int blocks, int kept) {
    return blocks > kept ? (double)(blocks - kept) / blocks : 0;
}

/* Each way, of the blocks' saved activations. `passes` counts only as one or several. */
static double offload_seconds(const Prices *prices, const ShardedModel *model, int blocks,
                              int passes) {
    ActivationSettings saved = model->passes->saved.settings;
    saved.layers = blocks;
    saved.passes = passes;
    int64_t bytes = activations_offloaded(&saved, blocks) * activations_kept_bytes(&saved);
    double filled = (double)sharded_model_usual_length(model) / (double)model->settings.seq_len;
    return price_offload(prices, filled * (double)bytes);
}

/* Collectives share the links with each other, and not with offloading. */
static Seconds beside(const Prices *prices, Seconds work, double collectives, double offload) {
    double both = collectives + price_exposed(prices, offload, collectives);
    work.traffic += price_exposed(prices, both, work.compute);
    return work;
}

static double message_seconds(const Prices *prices, const ShardedModel *model, const Stages *stages,
                              int from, int to) {
    if (to < 0 || to == stages_count(stages))
        return 0;
    int stride = mesh_group_size(model->parallel.mesh, GROUP_WORLD);
    int64_t bytes = cut_bytes(model, stages->first_unit[max64(from, to)], to < from,
                              sharded_model_usual_length(model));
    return price_send(prices, from % stages->ranks * stride, to % stages->ranks * stride,
                      (double)bytes);
}

/* The last stage has a copy of a tied embedding, and the first waits for the same sum. */
static void add_tied_copy(const Prices *prices, const ShardedModel *model, const Stages *stages,
                          int64_t micro_batches, Sums *sums, StageTime *time) {
    StateTime copy = state_time(prices, model, EMBEDDING_UNIT, micro_batches);
    int last = (stages->ranks - 1) * mesh_group_size(model->parallel.mesh, GROUP_WORLD);
    add_state(&sums->state, &copy);
    if (copy.own_gradient_bytes > 0)
        time->tied = 2 * price_send(prices, 0, last, copy.own_gradient_bytes / 2);
}

StageTime stage_time(const Prices *prices, const ShardedModel *model, const Stages *stages,
                     int stage, int64_t micro_batches) {
    Sums sums = sum_units(prices, model, stages_at(stages, stage), micro_batches);
    StageTime time = {.messages = {message_seconds(prices, model, stages, stage, stage + 1),
                                   message_seconds(prices, model, stages, stage, stage - 1)}};
    if (model->config->tied && stage > 0 && stage == stages_count(stages) - 1)
        add_tied_copy(prices, model, stages, micro_batches, &sums, &time);

    /* A turn finds the blocks in the ring that the one before it left, if that was this stage's. */
    int ring = stages->chunks > 1 ? 0 : GATHER_WINDOW;
    double offload = offload_seconds(prices, model, sums.backward_blocks,
                                     stages_count(stages) - stage % stages->ranks);
    double regather = sums.state.regather * share_beyond(sums.blocks, ring);
    time.actions[DIRECTION_FORWARD] = beside(prices, sums.work.forward, regather, offload);
    time.first_forward =
        beside(prices, sums.work.forward, sums.state.gather - sums.first_gather, offload);
    /* Later stages gather theirs while they wait for the pipeline to fill. */
    time.first_forward.traffic += stage == 0 ? sums.first_gather : 0;

    Seconds backward = sums.work.backward;
    backward.compute += sums.state.reduce.compute;
    double each = sums.regather_backward * share_beyond(sums.backward_blocks, ring) +
                  sums.state.reduce.traffic;
    time.actions[DIRECTION_BACKWARD] = beside(prices, backward, each, offload);
    Seconds last = beside(prices, backward, each + sums.state.finish - sums.last_reduce, offload);
    time.drain =
        fmax(last.traffic + sums.last_reduce - time.actions[DIRECTION_BACKWARD].traffic, 0);
    time.update = sums.state.update;
    return time;
}
