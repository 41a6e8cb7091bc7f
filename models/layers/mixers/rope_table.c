#include "models/layers/mixers/rope_table.h"

#include <math.h>

#include "kernels/operations/operations.h"

/* PyTorch divides a number by a tensor as number · (1 / tensor), and the rounding shows. */
static float llama3_frequency(const RopeConfig *rope, float frequency) {
    double length = (double)rope->original_positions;
    float factor = (float)rope->factor, wavelength = 1 / frequency * (float)(2 * M_PI);
    if (wavelength < (float)(length / rope->high_factor))
        return frequency;
    if (wavelength > (float)(length / rope->low_factor))
        return frequency / factor;
    float turns = 1 / wavelength * (float)length;
    float smooth =
        (turns - (float)rope->low_factor) / (float)(rope->high_factor - rope->low_factor);
    return (1 - smooth) * frequency / factor + smooth * frequency;
}

/* The pair, as a real number, that makes this many turns over the original positions. */
static double yarn_pair(const RopeConfig *rope, int64_t size, double turns) {
    return (double)size * log((double)rope->original_positions / (turns * 2 * M_PI)) /
           (2 * log(rope->theta));
}

/* Fast pairs keep their frequency, slow ones are divided by the factor, and a ramp joins them. */
static float yarn_frequency(const RopeConfig *rope, int64_t size, int64_t pair, float period) {
    double low = yarn_pair(rope, size, rope->beta_fast),
           high = yarn_pair(rope, size, rope->beta_slow);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, (double)(size - 1));
    if (low == high)
        high += 0.001;
    float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
    return 1 / ((float)rope->factor * period) * (1 - kept) + 1 / period * kept;
}

static float frequency_of(const RopeConfig *rope, const RopeDivisors *divisors, int64_t size,
                          int64_t pair) {
    float exponent = (float)(2 * pair) / (float)size;
    float period = (float)pow((double)(float)rope->theta, (double)exponent), frequency = 1 / period;
    switch (rope->kind) {
    case ROPE_LINEAR: return frequency / (float)rope->factor;
    case ROPE_LLAMA3: return llama3_frequency(rope, frequency);
    case ROPE_YARN: return yarn_frequency(rope, size, pair, period);
    case ROPE_LONG: return 1 / ((float)divisors->of_pair[pair] * period);
    case ROPE_PROPORTIONAL:
        return pair >= (int64_t)(rope->fraction * (double)size / 2)
                   ? 0
                   : frequency / (rope->factor > 0 ? (float)rope->factor : 1);
    default: return frequency;
    }
}

static void fill(const RopeConfig *rope, const RopeDivisors *divisors, int64_t rotary_size,
                 int64_t first, int64_t count, float *table) {
    int64_t half = rotary_size / 2;
    float frequencies[ATTENTION_MAX_HEAD_SIZE / 2] = {0};
    for (int64_t i = 0; i < half; i++)
        frequencies[i] = frequency_of(rope, divisors, rotary_size, i);
    for (int64_t row = 0; row < count; row++, table += rotary_size)
        for (int64_t i = 0; i < half; i++) {
            float sine, cosine;
            sincosf((float)(first + row) * frequencies[i], &sine, &cosine);
            table[i] = cosine * (float)rope->attention_factor;
            table[half + i] = sine * (float)rope->attention_factor;
        }
}

void rope_table_fill(const RopeConfig *rope, int64_t rotary_size, int64_t first, int64_t count,
                     float *table) {
    fill(rope, &rope->short_divisors, rotary_size, first, count, table);
}

void rope_table_fill_long(const RopeConfig *rope, int64_t rotary_size, int64_t first, int64_t count,
                          float *table) {
    fill(rope, &rope->long_divisors, rotary_size, first, count, table);
}
