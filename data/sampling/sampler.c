#include "data/sampling/sampler.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/random.h"

enum { ROUNDS = 8, PART_BITS = 60 };

/* Scaling by a power of two keeps whole weights in exact proportion. */
void phase_weigh(Phase *phase) {
    double total = 0;
    for (int i = 0; i < phase->source_count; i++)
        total += phase->sources[i].weight;
    int exponent;
    frexp(total, &exponent);
    int64_t later = 0;
    for (int i = phase->source_count - 1; i >= 0; i--) {
        PhaseSource *source = &phase->sources[i];
        source->parts = (int64_t)ldexp(source->weight, PART_BITS - exponent);
        source->parts_from_here = later += source->parts;
    }
}

void phase_free(Phase *phase) {
    for (int i = 0; i < phase->source_count; i++)
        free(phase->sources[i].path);
    free(phase->sources);
    *phase = (Phase){0};
}

/* How many a source takes of the first `draws` that the sources before it leave: its share of them,
 * to the nearest. */
static int64_t taken_of(const PhaseSource *source, int64_t draws) {
    int64_t all = source->parts_from_here;
    return source->parts == all ? draws
                                : (int64_t)(((__int128)draws * source->parts + all / 2) / all);
}

const char *run_unit_name(RunUnit unit) {
    static const char *const names[RUN_UNITS] = {"steps", "samples", "tokens"};
    return names[unit];
}

/* An amount of training, in each unit. */
typedef struct {
    int64_t in[RUN_UNITS];
} Amount;

static int64_t stage_of(Ramp ramp, Amount taken) {
    int64_t done = taken.in[ramp.unit];
    return done >= ramp.length ? RAMP_STAGES : RAMP_STAGES * done / ramp.length;
}

/* How many steps of `each` are left in the stage. */
static int64_t steps_in_stage(Ramp ramp, Amount taken, Amount each) {
    int64_t stage = stage_of(ramp, taken);
    if (stage == RAMP_STAGES)
        return INT64_MAX;
    int64_t end = divide_up((stage + 1) * ramp.length, RAMP_STAGES);
    return divide_up(end - taken.in[ramp.unit], each.in[ramp.unit]);
}

static int64_t ramp_value(Ramp ramp, int64_t full, int64_t stage) {
    return ramp.from + (full - ramp.from) * stage / RAMP_STAGES;
}

int64_t ramp_length(Ramp ramp, int64_t full, int64_t stage) {
    return stage == RAMP_STAGES ? full : max64(ramp.from, ramp_value(ramp, full, stage) / 8 * 8);
}

static StepSize size_after(const Phase *phase, Amount taken) {
    return (StepSize){
        ramp_value(phase->batch_ramp, phase->global_batch, stage_of(phase->batch_ramp, taken)),
        ramp_length(phase->length_ramp, phase->seq_len, stage_of(phase->length_ramp, taken))};
}

/* By the whole run. Each turn of the loop takes steps of one size. */
static Amount taken_before(const Phase *phase, int64_t step) {
    Amount taken = {{min64(phase->first_step, step) - 1, phase->samples, phase->tokens}};
    while (taken.in[IN_STEPS] < step - 1) {
        StepSize size = size_after(phase, taken);
        Amount each = {{1, size.samples, size.samples * size.seq_len}};
        int64_t steps = min64(steps_in_stage(phase->batch_ramp, taken, each),
                              steps_in_stage(phase->length_ramp, taken, each));
        steps = min64(steps, step - 1 - taken.in[IN_STEPS]);
        for (RunUnit unit = 0; unit < RUN_UNITS; unit++)
            taken.in[unit] += steps * each.in[unit];
    }
    return taken;
}

StepSize phase_step_size(const Phase *phase, int64_t step) {
    return size_after(phase, taken_before(phase, step));
}

int64_t phase_taken(const Phase *phase, int64_t step, RunUnit unit) {
    return taken_before(phase, step).in[unit];
}

int64_t phase_samples(const Phase *phase, int64_t step) {
    return phase_taken(phase, step, IN_SAMPLES);
}

static int64_t draws_before(const Phase *phase, int64_t step) {
    return phase_samples(phase, step) - phase->samples;
}

int64_t phase_counter(const Phase *phase, int source, int64_t step) {
    int64_t draws = draws_before(phase, step);
    for (int i = 0; i < source; i++)
        draws -= taken_of(&phase->sources[i], draws);
    return phase->sources[source].counter + taken_of(&phase->sources[source], draws);
}

int64_t phase_tokens(const Phase *phase, int64_t step) {
    return phase_taken(phase, step, IN_TOKENS);
}

double phase_epoch(const Phase *phase, int64_t step) {
    double drawn = (double)draws_before(phase, step), rows = 0;
    for (int i = 0; i < phase->source_count; i++)
        if (phase->sources[i].weight > 0) {
            drawn += (double)phase->sources[i].counter;
            rows += (double)phase->sources[i].rows;
        }
    return drawn / rows;
}

/* A last block that is not full stays in the last window. */
static int64_t shuffled(uint64_t key, const PhaseSource *source, int64_t index) {
    int64_t block = source->block, window = block * SHUFFLED_BLOCKS;
    if (block == 0 || source->rows <= window)
        return permute(key, source->rows, index);
    int64_t first = index / window * window, full_blocks = source->rows / block;
    int64_t place = first + permute(random_key(key, (uint64_t)first),
                                    min64(window, source->rows - first), index - first);
    return place / block == full_blocks
               ? place
               : permute(key, full_blocks, place / block) * block + place % block;
}

Sample phase_sample(const Phase *phase, int64_t step, int64_t row) {
    int64_t draw = draws_before(phase, step) + row;
    const PhaseSource *source = phase->sources;
    for (; taken_of(source, draw + 1) == taken_of(source, draw); source++)
        draw -= taken_of(source, draw);
    assert(source->rows > 0);
    int64_t counter = source->counter + taken_of(source, draw), index = counter % source->rows;
    if (phase->shuffle)
        index = shuffled(random_key((uint64_t)phase->seed, (uint64_t)(counter / source->rows)),
                         source, index);
    return (Sample){(int)(source - phase->sources), index, counter / source->rows};
}

/* A Feistel network permutes the next even power of two; applying it again until the result is in
 * range, fewer than four times on average, permutes the range. */
int64_t permute(uint64_t key, int64_t count, int64_t index) {
    int bits = 1;
    while ((int64_t)1 << (2 * bits) < count)
        bits++;
    uint64_t mask = ((uint64_t)1 << bits) - 1, value = (uint64_t)index;
    do {
        uint64_t left = value >> bits, right = value & mask;
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t mixed = left ^ (random_bits(key, right * ROUNDS + round) & mask);
            left = right;
            right = mixed;
        }
        value = left << bits | right;
    } while (value >= (uint64_t)count);
    return (int64_t)value;
}
