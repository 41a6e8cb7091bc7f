/* A matmul of any types and scales, one element of the result at a time. */
#pragma once

#include "kernels/operations/operations.h"

/* Runs on the caller's OpenMP threads, whose number does not change a bit. */
void cpu_plain_matmul(const Matmul *op);
