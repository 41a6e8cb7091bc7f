/* Box and Muller's transform: one draw gives the values at an even position and the next. Loops of
 * a fixed length with no branch let the compiler use vectors. */
#include "base/normal.h"

#include <math.h>
#include <string.h>

#include "base/random.h"

enum { PAIRS = 64 };

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* With x = m · 2^e and m within a factor of √2 of 1: log m = 2 · artanh((m − 1) / (m + 1)). */
static inline float logarithm(float x) {
    uint32_t shifted = bits_of(x) + (bits_of(1) - bits_of((float)M_SQRT1_2));
    float m = float_of((shifted & 0x7FFFFFu) + bits_of((float)M_SQRT1_2));
    float s = (m - 1) / (m + 1), z = s * s;
    float series = 2 + z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    return (float)((int32_t)(shifted >> 23) - 127) * (float)M_LN2 + s * series;
}

/* Taylor's series of the sine, for an angle in 2^−32 of a turn that is first brought within a
 * quarter turn of 0 by whole half turns. */
static inline float sine(uint32_t angle) {
    uint32_t half_turn = (angle + 0x40000000u) & 0x80000000u;
    float x = (float)(int32_t)(angle - half_turn) * (float)(M_PI * 0x1p-31), z = x * x;
    float series = 1.0f / 362880 - z * (1.0f / 39916800);
    series = 1 - z * (1.0f / 6 - z * (1.0f / 120 - z * (1.0f / 5040 - z * series)));
    return float_of(bits_of(x * series) ^ half_turn);
}

static void fill_pairs(uint64_t key, int64_t first, float std, float values[2 * PAIRS]) {
    float uniform[PAIRS], squares[PAIRS], cosines[PAIRS], sines[PAIRS];
    uint32_t angles[PAIRS];
    for (int i = 0; i < PAIRS; i++) {
        uint64_t bits = random_bits(key, (uint64_t)(first + i));
        uniform[i] = (float)(int64_t)(bits >> 32);
        angles[i] = (uint32_t)bits;
    }
    for (int i = 0; i < PAIRS; i++) {
        squares[i] = -2 * logarithm((uniform[i] + 0.5f) * 0x1p-32f);
        cosines[i] = sine(angles[i] + 0x40000000u) * std;
        sines[i] = sine(angles[i]) * std;
    }
    for (int i = 0; i < PAIRS; i++) {
        float radius = sqrtf(squares[i]);
        values[2 * i] = radius * cosines[i];
        values[2 * i + 1] = radius * sines[i];
    }
}

void normal_fill(uint64_t key, int64_t first, int64_t count, float std, float *values) {
    float run[2 * PAIRS];
    for (int64_t done = 0; done < count;) {
        int64_t skipped = (first + done) % 2, taken = min64(2 * PAIRS - skipped, count - done);
        fill_pairs(key, (first + done) / 2, std, run);
        memcpy(values + done, run + skipped, (size_t)taken * sizeof *values);
        done += taken;
    }
}
