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

static int64_t stage_of(Ramp ramp, int64_t step) {
    return step > ramp.steps ? RAMP_STAGES : RAMP_STAGES * (step - 1) / ramp.steps;
}

/* The first step of the next stage. */
static int64_t stage_end(Ramp ramp, int64_t step) {
    return step > ramp.steps ? INT64_MAX
                             : divide_up((stage_of(ramp, step) + 1) * ramp.steps, RAMP_STAGES) + 1;
}

static int64_t ramp_value(Ramp ramp, int64_t full, int64_t stage) {
    return ramp.from + (full - ramp.from) * stage / RAMP_STAGES;
}

int64_t ramp_length(Ramp ramp, int64_t full, int64_t stage) {
    return stage == RAMP_STAGES ? full : max64(ramp.from, ramp_value(ramp, full, stage) / 8 * 8);
}

StepSize phase_step_size(const Phase *phase, int64_t step) {
    return (StepSize){
        ramp_value(phase->batch_ramp, phase->global_batch, stage_of(phase->batch_ramp, step)),
        ramp_length(phase->length_ramp, phase->seq_len, stage_of(phase->length_ramp, step))};
}

/* The samples, or the tokens, of the phase's steps before `step`. */
static int64_t sum_before(const Phase *phase, int64_t step, bool tokens) {
    int64_t sum = 0;
    for (int64_t at = phase->first_step, next; at < step; at = next) {
        StepSize size = phase_step_size(phase, at);
        next =
            min64(step, min64(stage_end(phase->batch_ramp, at), stage_end(phase->length_ramp, at)));
        sum += (next - at) * size.samples * (tokens ? size.seq_len : 1);
    }
    return sum;
}

static int64_t draws_before(const Phase *phase, int64_t step) {
    return sum_before(phase, step, false);
}

int64_t phase_samples(const Phase *phase, int64_t step) {
    return phase->samples + draws_before(phase, step);
}

int64_t phase_counter(const Phase *phase, int source, int64_t step) {
    int64_t draws = draws_before(phase, step);
    for (int i = 0; i < source; i++)
        draws -= taken_of(&phase->sources[i], draws);
    return phase->sources[source].counter + taken_of(&phase->sources[source], draws);
}

int64_t phase_tokens(const Phase *phase, int64_t step) {
    return phase->tokens + sum_before(phase, step, true);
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
