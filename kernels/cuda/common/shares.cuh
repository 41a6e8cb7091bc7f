/* Sums over tokens in two steps, with no atomic: parts of a grid each leave their share in a row of
 * scratch, and a second kernel adds the rows up in a fixed order. */
#pragma once

#include "kernels/cuda/common/threads.cuh"

constexpr int64_t MAX_SHARES = 8 * MULTIPROCESSORS;

/* sums = or += the sum of the rows. */
struct Shares {
    const float *rows; /* [count, width] */
    int64_t count, width;
    DType dtype;
    void *sums; /* [width] of dtype */
    bool accumulate;
};

void launch_sum_shares(cudaStream_t stream, const Shares &shares);
