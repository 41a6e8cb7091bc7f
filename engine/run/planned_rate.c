#include "engine/run/planned_rate.h"

#include "engine/plan/time/cpu_rates.h"
#include "engine/plan/time/step_time.h"
#include "shard/cluster/agreement.h"

/* On the nominal CPU. A smaller run is not worth the time and memory that measuring takes. */
static const double LEAST_STEP_SECONDS = 0.05, LEAST_RUN_SECONDS = 2;

/* It goes by nothing that differs between hosts. */
static bool is_worth_measuring(const TrainerConfig *planned, int64_t steps) {
    double step = step_time_flops(planned) / planned->ranks / hardware_find("cpu")->matmul_flops;
    return step >= LEAST_STEP_SECONDS && (double)steps * step >= LEAST_RUN_SECONDS;
}

static PlannedRate rate_on(const Job *job, const TrainerConfig *planned, const Hardware *hardware,
                           const char *basis) {
    StepTime time = step_time_estimate(planned, job->self->local_size, hardware);
    PlannedRate rate = {.tokens_per_second = time.tokens_per_second,
                        .all_are_targets = !planned->documents};
    snprintf(rate.basis, sizeof rate.basis, "%s", basis);
    return rate;
}

static PlannedRate rate_on_gpu(const Job *job, const TrainerConfig *planned) {
    DeviceInfo info;
    job->backend->describe(job->device, &info);
    const Hardware *hardware = hardware_of_device(info.name);
    if (hardware)
        return rate_on(job, planned, hardware,
                       path_format("the table's rates for --gpu %s", hardware->name).text);
    PlannedRate none = {0};
    snprintf(none.basis, sizeof none.basis, "the table of hardware has no rates for %s", info.name);
    return none;
}

static PlannedRate rate_on_cpu(const Job *job, const TrainerConfig *planned, bool measures) {
    Hardware own;
    if (measures && cpu_rates_measure(planned, job->self->local_size, &own) == OK)
        return rate_on(job, planned, &own, "this machine's measured rates");
    Hardware nominal = hardware_nominal_cpu(planned->device.threads);
    return rate_on(job, planned, &nominal,
                   "a nominal CPU's rates; 'tessera plan' measures this machine's");
}

Status planned_rate_find(Job *job, const TrainerConfig *planned, int64_t steps, PlannedRate *rate) {
    bool is_cpu = strcmp(job->backend->name, "cpu") == 0;
    bool measures = is_cpu && is_worth_measuring(planned, steps);
    if (job->self->rank == 0)
        *rate = is_cpu ? rate_on_cpu(job, planned, measures) : rate_on_gpu(job, planned);
    return measures ? agree_to_go_on(job->control, "the planned rate") : OK;
}
