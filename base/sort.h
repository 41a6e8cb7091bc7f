/* A stable radix sort of places by their keys, and the search of what is sorted. */
#pragma once

#include <stdint.h>

/* Fills `order` with 0 to count - 1, sorted by key and then by place. No key is negative. `order`
 * and `scratch` each have `count` elements. */
void sort_places(const int32_t *keys, int32_t count, int32_t *order, int32_t *scratch);

/* The last place in ascending `values` that holds no more than `wanted`, or else 0. */
int64_t last_not_above(const int64_t *values, int64_t count, int64_t wanted);
