#include "engine/telemetry/statistics.h"

void statistics_lay_out(Statistics *statistics, int64_t wanted, int slots, Arena *arena) {
    int64_t bytes = wanted ? sizeof(StepMeasures) : 0;
    *statistics = (Statistics){.device = arena->device, .wanted = wanted, .slots = slots};
    statistics->totals = arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, bytes);
    statistics->results = arena_take(arena, MEMORY_HOST, PURPOSE_OPTIMIZER, slots * bytes);
}

void statistics_begin(const Statistics *statistics) {
    Device *device = statistics->device;
    if (statistics->wanted)
        device->backend->zero(device, STREAM_COMPUTE, statistics->totals, sizeof(StepMeasures));
}

static void measure(const Statistics *statistics, int measured, DType dtype, const void *x,
                    int64_t count) {
    statistics->device->backend->measure(
        statistics->device, &(Measure){dtype, count, x, &statistics->totals->of[measured]});
}

void statistics_add(const Statistics *statistics, const State *state, const Piece *piece,
                    void *const arrays[MAX_STATE_SLOTS]) {
    static const struct {
        const char *slot;
        int64_t asked_by;
    } kinds[MEASURED_GRADIENTS] = {[MEASURED_WEIGHTS] = {MASTER_SLOT, STATISTICS_PARAMETERS},
                                   [MEASURED_EXP_AVG] = {"exp_avg", STATISTICS_ADAM},
                                   [MEASURED_EXP_AVG_SQ] = {"exp_avg_sq", STATISTICS_ADAM}};
    if (!piece_is_counted(state->layout, piece))
        return;
    int64_t count = piece->region.count;
    for (int kind = 0; kind < COUNT_OF(kinds); kind++)
        for (int slot = 0; statistics->wanted & kinds[kind].asked_by && slot < state->slot_count;
             slot++)
            if (strcmp(state->slots[slot].name, kinds[kind].slot) == 0)
                measure(statistics, kind, state->slots[slot].dtype, arrays[slot], count);
    DType dtype = state->settings.gradient_dtype;
    if (statistics->wanted & STATISTICS_GRADIENTS)
        measure(statistics, MEASURED_GRADIENTS, dtype,
                dtype_at(dtype, state->gradients, piece->offset), count);
}

void statistics_end(const Statistics *statistics, int64_t step) {
    Device *device = statistics->device;
    if (statistics->wanted)
        device->backend->copy(device, STREAM_COMPUTE,
                              &(Copy){COPY_TO_HOST, &statistics->results[step % statistics->slots],
                                      statistics->totals, sizeof(StepMeasures)});
}

StepMeasures statistics_result(const Statistics *statistics, int64_t step) {
    return statistics->wanted ? statistics->results[step % statistics->slots] : (StepMeasures){0};
}
