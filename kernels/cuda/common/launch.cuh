/* The only two pieces of CUDA syntax that a C++ compiler cannot parse. Kernels go through these
 * macros, and use no CUB, cooperative groups or inline PTX, so that the tests can define the macros
 * otherwise and run the same source on the CPU. */
#pragma once

#ifndef LAUNCH
/* A kernel name with a comma in its template arguments goes in parentheses. */
#define LAUNCH(kernel, grid, block, shared_bytes, stream, ...)                                     \
    kernel<<<(grid), (block), (shared_bytes), (stream)>>>(__VA_ARGS__)

/* Declares `float *name` or `float name[]`: the block's dynamic shared memory, 16-byte aligned. */
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) float name[]

/* A thread makes `count` accesses of `size` bytes each. Only the tests count them. */
#define NOTE_ACCESSES(count, size)
#endif
