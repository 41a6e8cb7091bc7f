#include "engine/plan/time/step_time.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/plan/time/optimizer_time.h"
#include "engine/plan/time/stage_time.h"
#include "engine/train/pipeline/playback.h"
#include "engine/train/pipeline_config.h"

/* A round has a micro-batch for each of the pipeline's ranks. After a few, each takes as long as
 * the one before, so a step of more than these is extrapolated. */
enum { SETTLING_ROUNDS = 3, PLAYED_ROUNDS = 8 };

/* The caller frees them. */
static StageTime *time_stages(const TrainerConfig *config, const Prices *prices,
                              const Stages *stages, int64_t micro_batches) {
    Trainer trainer;
    stage_time_lay_out(&trainer, config);
    StageTime *times = NEW(StageTime, stages_count(stages));
    for (int stage = 0; stage < stages_count(stages); stage++)
        times[stage] = stage_time(prices, &trainer.model, stages, stage, micro_batches);
    for (int stage = 0; stage < stages_count(stages); stage++)
        seconds_add(&times[stage].update, optimizer_time(prices, &trainer.updater, stages, stage));
    trainer_free(&trainer);
    return times;
}

/* Its stage runs in each forward turn, and its hidden states lengthen the message. */
static void add_companion(const TrainerConfig *config, const Prices *prices, const Stages *stages,
                          int64_t micro_batches, StageTime *times) {
    TrainerConfig alone = companion_config(config);
    Stages own = config->companion.kind == COMPANION_SEPARATE ? trainer_stages(&alone) : *stages;
    StageTime *more = time_stages(&alone, prices, &own, micro_batches);
    for (int stage = 0; stage < stages_count(stages); stage++) {
        seconds_add(&times[stage].first_forward, more[stage].first_forward);
        seconds_add(&times[stage].actions[DIRECTION_FORWARD],
                    more[stage].actions[DIRECTION_FORWARD]);
        times[stage].messages[DIRECTION_FORWARD] += more[stage].messages[DIRECTION_FORWARD];
    }
    free(more);
}

typedef struct {
    Seconds busy;
    double end;
} RankTime;

typedef struct {
    Pipeline pipeline;
    const StageTime *stages;
    double contention;
    RankTime *ranks;
} Play;

static ComputeSeconds time_compute(void *context, Compute compute) {
    Play *play = context;
    const StageTime *stage = &play->stages[compute_stage(&play->pipeline, compute)];
    bool is_first = compute.direction == DIRECTION_FORWARD && compute.micro_batch == 0;
    Seconds seconds = is_first ? stage->first_forward : stage->actions[compute.direction];
    double message =
        compute_sends(&play->pipeline, compute) ? stage->messages[compute.direction] : 0;
    seconds.traffic += play->contention * message;
    seconds_add(&play->ranks[compute.rank].busy, seconds);
    return (ComputeSeconds){seconds_total(seconds), (1 - play->contention) * message};
}

/* The caller frees them. */
static RankTime *play_all(Play play) {
    int count = play.pipeline.ranks;
    RankSeconds *played = NEW(RankSeconds, count);
    play.ranks = NEW(RankTime, count);
    playback_run(&play.pipeline, time_compute, &play, played);
    for (int rank = 0; rank < count; rank++)
        play.ranks[rank].end = played[rank].end;
    free(played);
    return play.ranks;
}

static RankTime *play_or_extrapolate(Play play) {
    int64_t round = play.pipeline.ranks, all = play.pipeline.micro_batches;
    if (all <= PLAYED_ROUNDS * round)
        return play_all(play);
    play.pipeline.micro_batches = SETTLING_ROUNDS * round + all % round;
    RankTime *before = play_all(play);
    play.pipeline.micro_batches += round;
    RankTime *ranks = play_all(play);
    int64_t rounds_left = (all - play.pipeline.micro_batches) / round;
    double more = (double)rounds_left,
           pace = 0; /* of all ranks, which the slowest sets in the end */
    for (int i = 0; i < round; i++) {
        Seconds busy = {ranks[i].busy.compute - before[i].busy.compute,
                        ranks[i].busy.traffic - before[i].busy.traffic};
        pace = fmax(pace, fmax(seconds_total(busy), ranks[i].end - before[i].end));
        seconds_add(&ranks[i].busy, (Seconds){more * busy.compute, more * busy.traffic});
    }
    for (int i = 0; i < round; i++)
        ranks[i].end += more * pace;
    free(before);
    return ranks;
}

/* The gradient's norm makes all ranks wait for the last to have its gradients, and the next step
 * needs every stage's update. Without a pipeline nothing is left over for a bubble. */
static StepTime conclude(const Stages *stages, const StageTime *times, const RankTime *ranks,
                         double norm) {
    double summed = 0, longest_update = 0, meeting = norm + times[stages_count(stages) - 1].tied;
    Seconds busiest = {0};
    for (int rank = 0; rank < stages->ranks; rank++) {
        Seconds update = {0}, busy = ranks[rank].busy;
        double drain = 0;
        for (int chunk = 0; chunk < stages->chunks; chunk++) {
            seconds_add(&update, times[stages_index(stages, rank, chunk)].update);
            drain += times[stages_index(stages, rank, chunk)].drain;
        }
        summed = fmax(summed, ranks[rank].end + drain);
        longest_update = fmax(longest_update, seconds_total(update));
        seconds_add(&busy, (Seconds){update.compute, update.traffic + drain + meeting});
        if (seconds_total(busy) > seconds_total(busiest))
            busiest = busy;
    }
    double idle = summed + meeting + longest_update - seconds_total(busiest);
    StepTime time = {
        busiest.compute, busiest.traffic, stages->ranks > 1 ? fmax(idle, 0) : 0, 0, 0, 0};
    time.seconds = time.compute + time.traffic + time.bubble;
    return time;
}

void step_time_play(const Pipeline *pipeline, const StageTime *stages, double *ends) {
    RankTime *ranks = play_or_extrapolate((Play){.pipeline = *pipeline, .stages = stages});
    for (int rank = 0; rank < pipeline->ranks; rank++)
        ends[rank] = ranks[rank].end;
    free(ranks);
}

/* Of the all-reduce for the gradient norm, and of any for the optimizer's own norms. */
static double norm_seconds(const Prices *prices, const TrainerConfig *config) {
    int ranks = config->ranks;
    Mesh world = mesh_at((MeshShape){.size[AXIS_REPLICATE] = ranks}, 0);
    double hops = ranks > 1 ? log2(ranks) / (ranks - 1) : 0; /* so few bytes go by a tree */
    double empty = 2 * hops * price_ring(prices, &world, GROUP_WORLD, 0);
    return optimizer_all_reduces(&config->param_groups) ? 2 * empty : empty;
}

/* Of the gather of the weights' amaxes after an update in FP8. */
static double amax_seconds(const Prices *prices, const TrainerConfig *config) {
    if (!config->fp8 || config->forward_only || config->model->lora.rank)
        return 0;
    Mesh mesh = mesh_at(trainer_mesh_shape(config), 0);
    int ranks = fp8_weights_gathering_ranks(&mesh);
    double row = config->table->count * (double)sizeof(float);
    return ranks > 1 ? price_ring(prices, &mesh, GROUP_WORLD, (ranks - 1) * row) : 0;
}

static double flops_of_model(const TrainerConfig *config) {
    TokenFlops flops = param_groups_flops(&config->param_groups, config->model, config->table);
    return (double)(config->global_batch * trainer_sample_tokens(config)) *
           token_flops_at(&flops, trainer_usual_length(config), model_target_share(config->model));
}

double step_time_flops(const TrainerConfig *config) {
    TrainerConfig alone = companion_config(config);
    return flops_of_model(config) + (config->companion.kind ? flops_of_model(&alone) : 0);
}

StepTime step_time_estimate(const TrainerConfig *config, int node_ranks, const Hardware *hardware) {
    Prices prices = {hardware, config->dtype, node_ranks, config->ranks, .at_best = false};
    Stages stages = trainer_stages(config);
    int64_t micro_batches = trainer_micro_batches_of(config, config->global_batch);
    StageTime *times = time_stages(config, &prices, &stages, micro_batches);
    if (config->companion.kind)
        add_companion(config, &prices, &stages, micro_batches, times);
    Pipeline pipeline = trainer_pipeline(config, &stages, micro_batches);
    RankTime *ranks = play_or_extrapolate((Play){pipeline, times, hardware->contention, NULL});
    StepTime time = conclude(&stages, times, ranks,
                             norm_seconds(&prices, config) + amax_seconds(&prices, config));
    free(ranks);
    free(times);

    time.tokens_per_second =
        (double)(config->global_batch * trainer_sample_tokens(config)) / time.seconds;
    if (hardware->peak_flops > 0 && dtype_is_16_bit(config->dtype) && !config->forward_only)
        time.mfu = step_time_flops(config) / time.seconds / config->ranks / hardware->peak_flops;
    return time;
}
