#include "kernels/cpu/vector/declarations.h"

/* Copies elements into qkv, or out of it. */
INLINE void move(const LatentHeads *op, void *own, int64_t own_first, int64_t first, int64_t count,
                 bool backward) {
    void *apart = dtype_at(op->dtype, own, own_first),
         *packed = dtype_at(op->dtype, op->qkv, first);
    const size_t bytes = (size_t)count * (op->dtype == DTYPE_F32 ? sizeof(float) : sizeof(Bf16));
    memcpy(backward ? apart : packed, backward ? packed : apart, bytes);
}

/* All but the shared key's gradient. */
INLINE void move_head(const LatentHeads *op, LatentPlaces at, const bool backward) {
    const int64_t plain = op->plain_size, rotary = op->rotary_size;
    move(op, op->q, at.q, at.query + rotary, plain, backward);
    move(op, op->kv, at.kv, at.key + rotary, plain, backward);
    move(op, op->kv, at.kv + plain, at.value, op->value_size, backward);
    for (int64_t i = 0; i < rotary; i++) {
        const int64_t source = latent_rotary_source(op, i);
        move(op, op->q, at.q + plain + source, at.query + i, 1, backward);
        if (!backward)
            move(op, op->shared_key, at.shared_key + source, at.key + i, 1, false);
    }
}

static void sum_keys(const LatentHeads *op, int64_t t) {
    for (int64_t i = 0; i < op->rotary_size; i += LANES) {
        const int64_t left = op->rotary_size - i;
        Floats sum = {0};
        for (int64_t head = 0; head < op->heads; head++)
            sum += load_some(op->dtype, op->qkv, latent_places(op, t, head).key + i, left);
        for (int64_t lane = 0; lane < min64(left, LANES); lane++)
            store_one(op->dtype, op->shared_key,
                      t * op->key_stride + latent_rotary_source(op, i + lane), sum[lane]);
    }
}

void VARIANT(latent_heads_forward)(const LatentHeads *op) {
#pragma omp parallel for if (op->tokens * op->q_stride > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const LatentHeads own = *op; /* which the copies cannot change */
        for (int64_t head = 0; head < own.heads; head++)
            move_head(&own, latent_places(&own, t, head), false);
    }
}

void VARIANT(latent_heads_backward)(const LatentHeads *op) {
#pragma omp parallel for if (op->tokens * op->q_stride > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const LatentHeads own = *op;
        for (int64_t head = 0; head < own.heads; head++)
            move_head(&own, latent_places(&own, t, head), true);
        sum_keys(&own, t);
    }
}
