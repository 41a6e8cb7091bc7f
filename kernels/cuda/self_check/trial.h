/* One comparison of a library with a plain kernel. Descriptors that a library accepts can still
 * mean something else than was intended, and only numbers from the GPU show that.
 *
 * The reference always works in fp32, on the same values. Results are compared by the norm of their
 * difference: rounding keeps that within a few roundoffs of the result's norm, whereas a wrong
 * stride, mask or scale makes it comparable to the norm itself. */
#pragma once

#include "kernels/device.h"

/* In rounding to nearest. The second bounds fp16's too. */
#define F32_ROUNDOFF 0x1p-24
#define BF16_ROUNDOFF 0x1p-8

/* The same values twice on the device: as the checked operation takes them, and in fp32. */
typedef struct {
    DType dtype;
    int64_t count;
    void *checked;
    float *reference;
} Pair;

/* Holds the memory of one comparison. Failures stick to the device until trial_compare() returns
 * them. */
typedef struct {
    Device *device;
    Pair pairs[5];
    int pair_count;
    Documents documents; /* for all comparisons of attention */
} Trial;

/* A matrix within a pair, from element `first` on. */
typedef struct {
    const char *name;
    const Pair *pair;
    int64_t first, rows, columns, stride;
} Result;

/* NULL after a failure. The caller releases it. */
void *trial_reserve(Trial *trial, MemoryKind kind, int64_t bytes);
/* Values are uniform in ± scale. It lasts until trial_end(). */
Pair *trial_random_pair(Trial *trial, DType dtype, int64_t count, float scale);
/* Waits for both sides. `tolerance` is a share of the reference's norm. */
Status trial_compare(Trial *trial, const Result *result, double tolerance);
/* Frees the pairs, after which the next comparison can begin. */
void trial_end(Trial *trial);
