#include "engine/telemetry/statistics.h"

void statistics_lay_out(Statistics *statistics, const State *state, int64_t wanted, int slots,
                        Arena *arena) {
    int64_t bytes = wanted ? sizeof(StepMeasures) : 0;
    *statistics = (Statistics){.state = state, .wanted = wanted, .slots = slots};
    statistics->totals = arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, bytes);
    statistics->results = arena_take(arena, MEMORY_HOST, PURPOSE_OPTIMIZER, slots * bytes);
}

void statistics_begin(const Statistics *statistics) {
    Device *device = statistics->state->device;
    if (statistics->wanted)
        device->backend->zero(device, STREAM_COMPUTE, statistics->totals, sizeof(StepMeasures));
}

void statistics_add(const Statistics *statistics, const Piece *piece,
                    void *const arrays[STATE_KIND_COUNT]) {
    static const int64_t asked_by[MEASURED_COUNT] = {[STATE_MASTER] = STATISTICS_PARAMETERS,
                                                     [STATE_FIRST] = STATISTICS_ADAM,
                                                     [STATE_SECOND] = STATISTICS_ADAM,
                                                     [MEASURED_GRADIENTS] = STATISTICS_GRADIENTS};
    const State *state = statistics->state;
    const Layout *layout = state->layout;
    if (layout->mesh->place.replicate != 0 || layout->placements[piece->tensor].replica != 0)
        return;
    for (int kind = 0; kind < MEASURED_COUNT; kind++) {
        if (!(statistics->wanted & asked_by[kind]))
            continue;
        bool is_state = kind < STATE_KIND_COUNT;
        DType dtype = is_state ? state->arrays[kind].dtype : state->settings.gradient_dtype;
        const void *x = is_state ? arrays[kind] : dtype_at(dtype, state->gradients, piece->offset);
        state->device->backend->measure(state->device, &(Measure){dtype, piece->region.count, x,
                                                                  &statistics->totals->of[kind]});
    }
}

void statistics_end(const Statistics *statistics, int64_t step) {
    Device *device = statistics->state->device;
    if (statistics->wanted)
        device->backend->copy(device, STREAM_COMPUTE,
                              &(Copy){COPY_TO_HOST, &statistics->results[step % statistics->slots],
                                      statistics->totals, sizeof(StepMeasures)});
}

StepMeasures statistics_result(const Statistics *statistics, int64_t step) {
    return statistics->wanted ? statistics->results[step % statistics->slots] : (StepMeasures){0};
}
