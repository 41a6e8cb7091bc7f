/* The scratch of the project's own kernels, and the constants that it follows from. */
#pragma once

#include "kernels/operations/delta.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Elements in a pack unless a kernel says otherwise: 16 bytes of bf16. */
enum { PACK = 8 };
enum { MAX_BLOCK = 1024 };
/* The H100's. A constant rather than the GPU's own count, so that scratch sizes need no device and
 * sums have the same order on every GPU. */
enum { MULTIPROCESSORS = 132 };
/* The first step of a sum over tokens has no more threads than a GPU holds at once, since each adds
 * a pack to scratch. */
enum { SHARING_THREADS = MULTIPROCESSORS * MAX_BLOCK };
/* Blocks that sum squares or take measures: as many as a GPU holds at once. */
enum { SUMMING_BLOCKS = 8 * MULTIPROCESSORS };
/* Blocks that sort the experts' choices. */
enum { SORT_PARTS = 2 * MULTIPROCESSORS };

/* For the kernels that sum over tokens. Enough for a norm of any width up to this one. */
int64_t shares_scratch_bytes(int64_t width);
int64_t sort_choices_scratch_bytes(void);
int64_t square_sum_scratch_bytes(void);
int64_t measure_scratch_bytes(void);

HOST_DEVICE int64_t convolution_packs(const DeltaShape *shape) {
    return divide_up(delta_channels(shape), PACK);
}

/* The runs of tokens that the backward pass sums apart. */
int64_t convolution_runs(const DeltaShape *shape);
int64_t convolution_scratch_bytes(const DeltaShape *shape);

/* What scales a token's rows in the delta rule. */
typedef struct __attribute__((aligned(16))) {
    float q, k, in, out, beta, alpha, log_alpha, slope;
} RowFactors;

/* The delta rule's scratch: arrays by sequence, value head and chunk, whose heads are padded to
 * whole squares of DELTA_CHUNK. */
typedef struct {
    int64_t chunks, jobs; /* of a sequence, and of all value heads of all sequences */
    int key_squares, value_squares;
    RowFactors *factors;
    void *inverse, *p, *u, *states; /* of the operation's type, as are the next three */
    void *a, *d_y, *d_states;       /* these and the rest for a backward pass only */
    float *d_q, *d_k;
    float *d_a_log, *d_dt_bias; /* [batch · chunks, value_heads] */
    int64_t bytes;
} DeltaScratch;

DeltaScratch delta_scratch_lay_out(const DeltaShape *shape, bool backward, void *scratch);
int64_t delta_scratch_bytes(const DeltaShape *shape, bool backward);

#ifdef __cplusplus
}
#endif
