/* The header of a .npy file of integers. */
#pragma once

#include "data/formats/readers/token_format.h"

typedef struct {
    IntegerType type;
    int64_t start, count; /* of the values, which may lie past the bytes that were given */
} NpyArray;

Status npy_parse(const char *data, int64_t bytes, NpyArray *array);
