/* Multi-head latent attention, which takes the place of a block's Q, K and V. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* With a kv_rank of 0 there is none. A query or a key has a plain part and a rotary one. */
typedef struct {
    int64_t query_rank; /* of the queries' latent; 0 if they come straight from the input */
    int64_t kv_rank;
    int64_t plain_size, rotary_size, value_size;
    bool interleaved; /* element 2i is rotated with 2i + 1 */
} LatentSpec;
