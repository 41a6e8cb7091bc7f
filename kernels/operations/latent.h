/* The operation that latent attention adds to attention's. operations.h's rules hold. */
#pragma once

#include "kernels/operations/operations.h"

/* Puts each head's query, key and value together, as attention's packed rows. In those a query or a
 * key begins with its rotary part, in the order that the rope operation turns, which leaves q·k as
 * it was.
 *
 * The forward pass writes `qkv`. The backward pass reads gradients there and writes the other
 * three, that of the shared key being the sum over the heads. */
typedef struct {
    DType dtype;
    int64_t tokens, heads, plain_size, rotary_size, value_size; /* the rotary size is even */
    bool interleaved; /* q and the shared key pair element 2i with 2i + 1 */
    int64_t q_stride, key_stride;
    void *q;          /* [tokens, heads · (plain + rotary)] */
    void *kv;         /* [tokens, heads · (plain + value)], dense */
    void *shared_key; /* [tokens, rotary]: that part of every head's key */
    void *qkv;        /* [tokens, heads · (2 · (rotary + plain) + value)], dense */
} LatentHeads;

/* Where one head of one token begins, in elements. */
typedef struct {
    int64_t q, kv, shared_key;
    int64_t query, key, value; /* in qkv */
} LatentPlaces;

HOST_DEVICE LatentPlaces latent_places(const LatentHeads *op, int64_t token, int64_t head) {
    const int64_t size = op->plain_size + op->rotary_size;
    const int64_t row = token * op->heads * (2 * size + op->value_size);
    LatentPlaces places = {token * op->q_stride + head * size,
                           (token * op->heads + head) * (op->plain_size + op->value_size),
                           token * op->key_stride,
                           row + head * size,
                           row + (op->heads + head) * size,
                           row + 2 * op->heads * size + head * op->value_size};
    return places;
}

/* Where element i of a rotary part in qkv lies in that of q or the shared key. */
HOST_DEVICE int64_t latent_rotary_source(const LatentHeads *op, int64_t i) {
    const int64_t pairs = op->rotary_size / 2;
    return !op->interleaved ? i : i < pairs ? 2 * i : 2 * (i - pairs) + 1;
}
