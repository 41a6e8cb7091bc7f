#include "engine/plan/time/step_time.h"

static double token_flops(const TrainerConfig *config) {
    TokenFlops flops = param_groups_flops(&config->param_groups, config->model, config->table);
    return flops.fixed + flops.per_position * (double)config->seq_len;
}

double step_time_lower_bound(const TrainerConfig *config, int node_ranks,
                             const Hardware *hardware) {
    (void)node_ranks;
    const Strategy *strategy = &config->strategy;
    int64_t rows = round_up(divide_up(config->global_batch, trainer_data_ranks(config)),
                            strategy->micro_batch);
    double ranks = (double)(strategy->tensor * strategy->context * strategy->pipeline);
    return (double)(rows * config->seq_len) * token_flops(config) / ranks / hardware->matmul_flops;
}

StepTime step_time_estimate(const TrainerConfig *config, int node_ranks, const Hardware *hardware) {
    const Strategy *strategy = &config->strategy;
    int64_t micro_batches = divide_up(divide_up(config->global_batch, trainer_data_ranks(config)),
                                      strategy->micro_batch);
    StepTime time = {.compute = step_time_lower_bound(config, node_ranks, hardware)};
    time.bubble = time.compute * (double)(strategy->pipeline - 1) /
                  (double)(micro_batches * strategy->chunks);
    time.seconds = time.compute + time.bubble;
    time.tokens_per_second = (double)(config->global_batch * config->seq_len) / time.seconds;
    if (hardware->peak_flops > 0)
        time.mfu =
            time.tokens_per_second * token_flops(config) / config->ranks / hardware->peak_flops;
    return time;
}
