/* Dropout's masks. Whether an element is kept is a pure function of a key and the element's place
 * in the global batch: its sequence, head, position and column. So a mask is never stored, and it
 * is the same on every device and layout and each time that it is computed. */
#pragma once

#include <stdbool.h>

#include "base/random.h"

/* Where an operation's sequences and heads lie in the global batch and the whole model. */
typedef struct {
    uint64_t key; /* of one step and one place in the model */
    int64_t first_sequence, sequence_step, first_head;
    /* Unless they are NULL, each document is a sequence of its own, wherever it lies. By token: the
     * document's number in the global batch, and where it starts in its row. */
    const int32_t *sequences, *starts;
} MaskPlace;

HOST_DEVICE uint64_t mask_global_key(const MaskPlace *place, int64_t global, int64_t head) {
    return random_key(random_key(place->key, (uint64_t)global),
                      (uint64_t)(place->first_head + head));
}

/* Of a whole row. */
HOST_DEVICE uint64_t mask_head_key(const MaskPlace *place, int64_t sequence, int64_t head) {
    return mask_global_key(place, place->first_sequence + sequence * place->sequence_step, head);
}

HOST_DEVICE uint64_t mask_row_key(uint64_t head_key, int64_t position) {
    return random_bits(head_key, (uint64_t)position);
}

/* Where in a token's row the positions of its masks count from. */
HOST_DEVICE int64_t mask_origin(const MaskPlace *place, int64_t token) {
    return place->sequences ? place->starts[token] : 0;
}

/* The row key of one head of a token that counts through rows of `seq_len`. */
HOST_DEVICE uint64_t mask_query_key(const MaskPlace *place, int64_t token, int64_t seq_len,
                                    int64_t head) {
    const uint64_t head_key = place->sequences
                                  ? mask_global_key(place, place->sequences[token], head)
                                  : mask_head_key(place, token / seq_len, head);
    return mask_row_key(head_key, token % seq_len - mask_origin(place, token));
}

/* That of head 0. */
HOST_DEVICE uint64_t mask_token_key(const MaskPlace *place, int64_t token, int64_t seq_len) {
    return mask_query_key(place, token, seq_len, 0);
}

/* Turns `x`, a column plus the low half of its row's key, into that element's random bits. It has
 * only 32-bit operations, which vectors and GPUs are fast at, and takes vectors too. */
#define MASK_MIX(x, high_half)                                                                     \
    do {                                                                                           \
        (x) *= 0x9E3779B1u;                                                                        \
        (x) = (((x) ^ ((x) >> 16)) + (high_half)) * 0x85EBCA6Bu;                                   \
        (x) = ((x) ^ ((x) >> 13)) * 0xC2B2AE35u;                                                   \
        (x) ^= (x) >> 16;                                                                          \
    } while (0)

/* An element is kept, and multiplied by `scale`, if its bits are at least `threshold`. */
typedef struct {
    uint32_t threshold;
    float scale;
} MaskRate;

/* For a rate from 0 to below 1. */
HOST_DEVICE MaskRate mask_rate(float rate) {
    MaskRate result = {(uint32_t)(rate * 4294967296.0f), 1 / (1 - rate)};
    return result;
}

HOST_DEVICE float mask_factor(MaskRate rate, uint64_t row_key, int64_t column) {
    uint32_t bits = (uint32_t)column + (uint32_t)row_key;
    MASK_MIX(bits, (uint32_t)(row_key >> 32));
    return bits >= rate.threshold ? rate.scale : 0;
}
