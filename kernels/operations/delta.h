/* The operations of a gated delta layer, on the terms of operations.h: a short convolution, the
 * gated delta rule, and the gate on its result, which gated attention has too. */
#pragma once

#include "kernels/operations/operations.h"

enum { DELTA_MAX_HEAD_SIZE = 256, CONVOLUTION_MAX_TAPS = 8 };

/* Value head h reads query and key head h / (value_heads / key_heads). */
typedef struct {
    DType dtype;
    int64_t batch, seq_len, key_heads, value_heads;
    int64_t key_size, value_size; /* at most DELTA_MAX_HEAD_SIZE */
    int64_t taps;                 /* of the convolution; at most CONVOLUTION_MAX_TAPS */
} DeltaShape;

/* The width of a row of all query heads, all key heads and all value heads. */
HOST_DEVICE int64_t delta_channels(const DeltaShape *shape) {
    return 2 * shape->key_heads * shape->key_size + shape->value_heads * shape->value_size;
}

/* out[t][c] = silu(Σ weight[c][taps − 1 − back] · x[t − back][c]), over the `back` from 0 to below
 * `taps` that stay in t's document. The forward pass writes `out`. The backward pass spoils
 * `d_out`, and writes `d_x` and `d_weight`. */
typedef struct {
    DeltaShape shape;
    int64_t stride;     /* from row to row of x, `before` and d_x */
    const void *x;      /* [batch · seq_len, channels] */
    const void *weight; /* [channels, taps] */
    /* NULL, or for a forward pass over one document the rows ahead of x: [taps − 1, channels]. */
    const void *before;
    void *out, *d_out; /* [batch · seq_len, channels], dense */
    void *d_x;         /* like x */
    Gradient d_weight;
    Documents documents;
} Convolution;

/* How many of the taps reach a row from token t, going back. */
HOST_DEVICE int convolution_taps_back(const Convolution *op, int64_t t) {
    const DeltaShape *shape = &op->shape;
    return (int)(op->before ? shape->taps
                            : min64(shape->taps,
                                    document_position(&op->documents, t, shape->seq_len) + 1));
}

/* How many tokens, from t on, read t's row. */
HOST_DEVICE int convolution_taps_ahead(const Convolution *op, int64_t t) {
    const int64_t length = op->shape.seq_len;
    return (int)min64(op->shape.taps, document_end(&op->documents, t, length) - t % length);
}

/* Each value head has a state S, [key_size, value_size], which is 0 as a document starts. With q
 * and k divided by √(Σ x² + DELTA_EPSILON), and q by √key_size too, each token in turn does
 *
 *     S ·= α,   S += β · k (v − Sᵀk)ᵀ,   out = Sᵀq,
 *
 * where α = exp(−exp(a_log) · softplus(a + dt_bias)) and β = sigmoid(b).
 *
 * Back ends take DELTA_CHUNK tokens at a time, as matrices with a row for each. Let D[i][j] be the
 * product of the α after token j up to token i, and 0 above the diagonal. Let `in` be the product
 * up to each token, `out` that after it, and γ that of all. With a vector scaling rows,
 *
 *     A = β · KKᵀ ∘ D below the diagonal    U = (I + A)⁻¹ (β · (V − in · KS))
 *     P = QKᵀ ∘ D                           O = in · QS + PU        S ← γS + Kᵀ(out · U).
 *
 * A document's first token has α = 0. Decays are only ever multiplied, so none can overflow or
 * cancel. The state and all sums are fp32, but a matmul's operands may be rounded to `dtype`.
 *
 * The forward pass writes `out`, and keeps nothing. The backward pass computes the states again,
 * and from dO and the next chunk's dS takes
 *
 *     dY = (I + A)⁻ᵀ (PᵀdO + out · K dS)    dV = β · dY      db = (1 − β) · Σ dY ∘ U along a row
 *     dP = dO Uᵀ                            dA = −dY Uᵀ      dS ← γ dS + Qᵀ(in · dO) − Kᵀ(in · dV).
 *
 * The gradient of a token's log α adds up, over every decay that has that α as a factor, the decay
 * times its gradient. */
typedef struct {
    DeltaShape shape;
    int64_t gate_stride;         /* from row to row of a, b, d_a and d_b */
    const void *qkv;             /* [batch · seq_len, channels] */
    const void *a, *b;           /* [batch · seq_len, value_heads] */
    const void *a_log, *dt_bias; /* [value_heads] */
    /* NULL, or for a forward pass over one document the states that it starts from, which it
     * updates: [value_heads, key_size, value_size]. */
    float *state;
    void *out;         /* [batch · seq_len, value_heads · value_size] */
    const void *d_out; /* like out */
    void *d_qkv;       /* may be qkv */
    void *d_a, *d_b;
    Gradient d_a_log, d_dt_bias;
    Documents documents;
} DeltaRule;

enum { DELTA_CHUNK = 64 };
#define DELTA_EPSILON 1e-6f

typedef struct {
    float alpha, beta;
    float log_alpha, slope; /* the derivatives of log α by a_log, and by a or dt_bias */
} DeltaGates;

/* A position past the sequence's end leaves the state as it is. */
HOST_DEVICE DeltaGates delta_gates(const DeltaRule *op, int64_t sequence, int64_t position,
                                   int64_t head) {
    const DType dtype = op->shape.dtype;
    DeltaGates gates = {1, 0, 0, 0};
    if (position >= op->shape.seq_len)
        return gates;
    const int64_t token = sequence * op->shape.seq_len + position;
    const int64_t at = token * op->gate_stride + head;
    const float x = dtype_get(dtype, op->a, at) + dtype_get(dtype, op->dt_bias, head);
    const float rate = expf(dtype_get(dtype, op->a_log, head)), small = expf(-fabsf(x));
    const bool starts = !op->state && position == document_start(&op->documents, token);
    gates.log_alpha = -rate * ((x > 0 ? x : 0) + log1pf(small));
    gates.slope = -rate * (x > 0 ? 1 : small) / (1 + small);
    gates.alpha = starts ? 0 : expf(gates.log_alpha);
    gates.beta = 1 / (1 + expf(-dtype_get(dtype, op->b, at)));
    return gates;
}

/* out = x · sigmoid(gate), or x · silu(gate). The forward pass writes `out`; the backward pass
 * turns `d_x` from the gradient of `out` into that of x, and writes `d_gate`. */
typedef struct {
    DType dtype;
    int64_t tokens, width;
    int64_t gate_stride; /* from row to row of gate and d_gate */
    bool silu;
    const void *x, *gate; /* [tokens, width] */
    void *out, *d_x, *d_gate;
} OutputGate;
