/* The arguments and the meaning of the operations that every model's layers use, and the
 * conventions of all the headers in this folder.
 *
 * Matrices are row-major and dense unless a stride, in elements, is given. A `void *` holds the
 * struct's `dtype`, F32, BF16 or F16, unless its comment names another; arithmetic is fp32 and a
 * stored value is rounded once, to nearest. All pointers are device memory, aligned to their
 * element and no more: back ends are fastest on 16-byte aligned rows and right on any. Any size
 * from 1 up is valid, past 2^31 elements too. Outputs do not overlap inputs unless that is said.
 * The same arguments give the same bits, except in cuDNN's attention when not deterministic.
 *
 * An `amax`, unless it is NULL, is raised to the largest magnitude of an output as it is stored,
 * where NaN is the largest of all. The caller zeroes it first. fp8.h says what it is for.
 */
#pragma once

#include <math.h>

#include "base/dtype.h"
#include "base/nf4.h"
#include "kernels/operations/mask.h"

/* The documents that tile each sequence of a batch. A token's own takes the positions from its
 * `starts` entry to below its `ends` entry. With NULLs, each sequence is one document. */
typedef struct {
    const int32_t *starts, *ends; /* [sequences · length] */
} Documents;

HOST_DEVICE int64_t document_start(const Documents *documents, int64_t token) {
    return documents->starts ? documents->starts[token] : 0;
}

HOST_DEVICE int64_t document_end(const Documents *documents, int64_t token, int64_t length) {
    return documents->ends ? documents->ends[token] : length;
}

/* How many tokens of its document come before this one. */
HOST_DEVICE int64_t document_position(const Documents *documents, int64_t token, int64_t length) {
    return token % length - document_start(documents, token);
}

/* Where a weight's gradient goes. With NULL data it is not wanted. */
typedef struct {
    void *data;
    DType dtype;
    bool accumulate; /* add to what is there, rather than overwrite it */
} Gradient;

/* A matrix whose values are its stored elements times *scale. */
typedef struct {
    const void *data;
    DType dtype; /* E4M3 or E5M2 only if the other operand is one of these too */
    int64_t stride;
    bool transposed;
    const float *scale; /* on the device, so that a kernel can have just written it; NULL for 1 */
} MatmulOperand;

/* c = a·b, or c += a·b. Training uses three kinds: forward (b transposed), input gradient (neither)
 * and weight gradient (a transposed). Without `accumulate`, c is not read. The scales multiply each
 * finished sum. */
typedef struct {
    int64_t m, n, k;
    MatmulOperand a; /* [m, k], or [k, m] if transposed */
    MatmulOperand b; /* [k, n], or [n, k] if transposed */
    void *c;         /* [m, n] */
    DType c_dtype;   /* F32, BF16 or F16 */
    int64_t c_stride;
    bool accumulate;
    bool fast_accumulation; /* a GPU may keep FP8's partial sums in fewer bits than fp32 has */
} Matmul;

/* Whether the tuned GEMMs take it. Any other matmul takes a plain kernel, which is far slower,
 * unless it is matmul_is_fp8(). */
static inline bool matmul_is_tuned(const Matmul *op) {
    return op->a.dtype == op->b.dtype && !dtype_is_fp8(op->a.dtype) && !op->a.scale &&
           !op->b.scale && (op->c_dtype == op->a.dtype || op->c_dtype == DTYPE_F32);
}

/* What each finished sum is multiplied by. It reads device memory. */
HOST_DEVICE float matmul_scale(const Matmul *op) {
    return (op->a.scale ? *op->a.scale : 1) * (op->b.scale ? *op->b.scale : 1);
}

/* c = a·b + bias in every row, for a matmul that does not accumulate and whose c is dense and has
 * a's dtype, unless that is FP8. The sum is rounded before the bias is added, or only after. */
typedef struct {
    Matmul matmul;
    const void *bias; /* [n] of c_dtype */
} BiasedMatmul;

/* out = each code's level · its block's absmax. */
typedef struct {
    DType dtype;
    int64_t count;          /* a multiple of NF4_BLOCK */
    const Nf4Block *blocks; /* [count / NF4_BLOCK] */
    void *out;              /* [count] */
} Dequantize;

/* out[t] = table[ids[t] − first_id], or zeros where that is not a row of the table. With
 * `keeps_others`, such a row of `out` is left as it is instead. */
typedef struct {
    DType dtype;
    int64_t tokens, width, first_id, table_rows; /* table_rows may be 0 */
    const int32_t *ids;                          /* [tokens] */
    const void *table;                           /* [table_rows, width] */
    void *out;                                   /* [tokens, width] */
    bool keeps_others;
} EmbeddingForward;

/* d_table[ids[t] − first_id] += d_out[t]. A row's terms are summed in fp32, in token order, and
 * added to it once. Other rows are untouched. */
typedef struct {
    DType dtype, gradient_dtype; /* gradient_dtype is dtype or F32 */
    int64_t tokens, width, first_id, table_rows;
    const int32_t *ids;   /* [tokens] */
    const int32_t *order; /* [tokens]: the values of t, sorted by ids[t] and then by t */
    const void *d_out;    /* [tokens, width] */
    void *d_table;        /* [table_rows, width] of gradient_dtype */
} EmbeddingBackward;

/* Dropout within another operation, with the masks that Dropout, below, has for the same rows. */
typedef struct {
    float rate; /* 0 for none */
    int64_t seq_len, first;
    MaskPlace place;
} RowDropout;

HOST_DEVICE uint64_t row_dropout_key(const RowDropout *dropout, int64_t t) {
    return mask_token_key(&dropout->place, dropout->first + t, dropout->seq_len);
}

/* With a branch, sum = in + branch, and x is `sum` as stored; without, x is `in` and `sum` is
 * unused. inverse_rms = 1 / sqrt(mean(x²) + epsilon) and out = x · inverse_rms · weight.
 * Normalising a stored sum again, without a branch, gives the same bits.
 *
 * With `mean` it is LayerNorm: the row's mean is stored there and taken from x first, and `bias` is
 * added last. For RMSNorm, here and in the next two, `plus_one` puts 1 + weight in the weight's
 * place. */
typedef struct {
    DType dtype;
    int64_t tokens, width;
    float epsilon;
    const void *in, *branch; /* [tokens, width]; branch may be NULL */
    const void *weight;      /* [width] */
    void *sum;               /* [tokens, width]; may be `in` */
    void *out;               /* [tokens, width] */
    float *inverse_rms;      /* [tokens] */
    float *mean;             /* [tokens], or NULL */
    const void *bias;        /* [width], with `mean` only */
    bool plus_one;
    float *amax;        /* of `out` */
    RowDropout dropout; /* of the branch, which is rounded after it and left as it is */
} NormForward;

/* d_in = d_residual + the gradient through the norm; d_weight = or += the sum over tokens.
 * A bias's gradient is sum_rows of d_out. */
typedef struct {
    DType dtype, gradient_dtype; /* gradient_dtype is dtype or F32 */
    int64_t tokens, width;
    const void *x, *d_out;    /* [tokens, width] */
    const void *weight;       /* [width] */
    const float *inverse_rms; /* [tokens] */
    const float *mean;        /* [tokens] for LayerNorm, or NULL */
    const void *d_residual;   /* [tokens, width]; NULL for zero */
    void *d_in;               /* [tokens, width]; may be d_residual */
    void *d_weight;           /* [width] of gradient_dtype */
    bool accumulate, plus_one;
    float *amax; /* of d_in or, with dropout, of d_branch */
    /* With a rate, d_branch = this dropout of d_in as stored. */
    RowDropout dropout;
    void *d_branch; /* [tokens, width] */
} NormBackward;

/* RMSNorm, in place, of each of the first `heads` heads of each row of x. The forward pass first
 * copies them to `saved`. The backward pass reads that, turns x from the output's gradient into the
 * input's, and gives d_weight = or += the sum over tokens and heads. */
typedef struct {
    DType dtype, gradient_dtype; /* gradient_dtype is dtype or F32 */
    int64_t tokens, heads, stride;
    int64_t head_size; /* at most ATTENTION_MAX_HEAD_SIZE */
    float epsilon;
    void *x;            /* [tokens, stride] */
    void *saved;        /* [tokens, heads · head_size] */
    const void *weight; /* [head_size]; with plus_one, NULL for zeros */
    void *d_weight;     /* [head_size] of gradient_dtype; NULL if the weight is */
    bool accumulate, plus_one;
} HeadNorm;

/* out[t] = in[t] + rows[document_position(first + t)] in sequences of length `period`: a bias has a
 * period of 1, and learned positions that of a sequence. */
typedef struct {
    DType dtype;
    int64_t tokens, width, period, first;
    const void *in;      /* [tokens, width] */
    const void *rows;    /* [period, width] */
    void *out;           /* [tokens, width]; may be `in` */
    Documents documents; /* of the tokens before `first` too */
} AddRows;

/* The gradient of those rows: sums[r] = or += Σ x[t] over the t that took row r. */
typedef struct {
    DType dtype, gradient_dtype; /* gradient_dtype is dtype or F32 */
    int64_t tokens, width, period, first;
    const void *x; /* [tokens, width] */
    void *sums;    /* [sum_rows_count(), width] of gradient_dtype */
    bool accumulate;
    Documents documents;
    int64_t longest_document; /* 0 for no limit */
} SumRows;

HOST_DEVICE int64_t sum_rows_count(const SumRows *op) {
    return op->longest_document ? min64(op->longest_document, op->period) : op->period;
}

/* The first t from `from` on that took `row`, found a document at a time; `tokens` or more if there
 * is none. */
HOST_DEVICE int64_t sum_rows_find_token(const SumRows *op, int64_t row, int64_t from) {
    for (int64_t token = op->first + from; token < op->first + op->tokens;) {
        int64_t sequence = token - token % op->period;
        int64_t wanted = sequence + document_start(&op->documents, token) + row;
        int64_t end = sequence + document_end(&op->documents, token, op->period);
        if (token <= wanted && wanted < end)
            return wanted - op->first;
        token = end;
    }
    return op->tokens;
}

/* The next t that took the same row. */
HOST_DEVICE int64_t sum_rows_next_token(const SumRows *op, int64_t row, int64_t t) {
    return op->documents.starts ? sum_rows_find_token(op, row, t + 1) : t + op->period;
}

/* out = or += in · gain · mask_factor(), which is also its own backward pass. Row t is head 0 of
 * position (first + t) % seq_len of sequence (first + t) / seq_len, and its columns count from
 * first_column. */
typedef struct {
    DType dtype;
    int64_t tokens, width, stride, seq_len, first, first_column;
    float rate, gain;
    MaskPlace place;
    const void *in; /* [tokens, width] */
    void *out;      /* [tokens, width]; may be `in` */
    bool accumulate;
} Dropout;

HOST_DEVICE MaskRate dropout_rate(const Dropout *op) {
    MaskRate rate = mask_rate(op->rate);
    rate.scale *= op->gain;
    return rate;
}

HOST_DEVICE uint64_t dropout_row_key(const Dropout *op, int64_t t) {
    return mask_token_key(&op->place, op->first + t, op->seq_len);
}

/* Rotates, in place, the first `heads` heads of each row. Row t is at document_position(first + t).
 * With h = rotated / 2, (x[i], x[i + h]) becomes (x[i]·cos − x[i + h]·sin, x[i + h]·cos +
 * x[i]·sin). `inverse` negates sin, which is the backward pass. */
typedef struct {
    DType dtype;
    int64_t tokens, seq_len, heads, head_size, stride;
    int64_t first;      /* of the tokens that `documents` describes */
    int64_t rotated;    /* a head's leading elements that turn; even */
    void *x;            /* [tokens, stride] */
    const float *table; /* [seq_len, rotated]: h cosines, then h sines */
    bool inverse;
    Documents documents;
    /* Unless it is NULL, this table serves the documents of more than `long_after` tokens. */
    const float *long_table;
    int64_t long_after;
    /* [tokens], or NULL. Row t is then the token places[t], rather than first + t. */
    const int32_t *places;
} Rope;

HOST_DEVICE const float *rope_angles(const Rope *op, int64_t row) {
    const Documents *documents = &op->documents;
    const int64_t t = op->places ? op->places[row] : op->first + row;
    bool is_long =
        op->long_table &&
        document_end(documents, t, op->seq_len) - document_start(documents, t) > op->long_after;
    return (is_long ? op->long_table : op->table) +
           document_position(documents, t, op->seq_len) * op->rotated;
}

/* Which keys of its document a query may see. */
typedef enum {
    ATTENTION_CAUSAL,        /* its own and those before it, which a window narrows further */
    ATTENTION_BIDIRECTIONAL, /* all; there is no window and no KV cache */
} AttentionMask;

/* All that a library's plan for attention depends on. With fewer key/value heads than query heads
 * (GQA), query head h reads key/value head h / (heads / kv_heads). */
typedef struct {
    DType dtype;
    int64_t batch, seq_len, heads, kv_heads;
    int64_t head_size;  /* even, at most ATTENTION_MAX_HEAD_SIZE */
    int64_t value_size; /* of a head of v and of out; likewise */
    int64_t window;     /* the keys that a query sees, its own included; 0 for all before it */
    float dropout;      /* the rate, of the probabilities */
    bool has_documents; /* the operation's `documents` are not NULL */
    /* Both or neither are 0. Otherwise no document is longer and no row has more, padding included,
     * and a back end that is prepared for the shape also takes it with any shorter seq_len. */
    int64_t longest_document, most_documents;
    AttentionMask mask;
    /* Of the scores; positive. It is a double so that each kernel rounds the factor that it needs,
     * such as scale · log₂ e or 1 / scale, only once. */
    double scale;
    float soft_cap;    /* c, which turns each scaled score s into c · tanh(s / c); 0 for none */
    int64_t q_stride;  /* from row to row of q and d_q */
    int64_t kv_stride; /* from row to row of k, v, d_k and d_v */
} AttentionShape;

enum { ATTENTION_MAX_HEAD_SIZE = 512 };

/* The usual scale, 1 / √head_size, with the root taken in fp32. */
static inline double attention_scale(int64_t head_size) {
    return 1 / (double)sqrtf((float)head_size);
}

/* The width of a packed row: all query heads, all key heads, all value heads. */
HOST_DEVICE int64_t attention_qkv_width(const AttentionShape *shape) {
    return (shape->heads + shape->kv_heads) * shape->head_size +
           shape->kv_heads * shape->value_size;
}

/* `shape` with the usual scale and the strides of packed rows. Values that have no size yet take
 * the keys'. */
static inline AttentionShape attention_packed(AttentionShape shape) {
    shape.value_size = shape.value_size ? shape.value_size : shape.head_size;
    shape.scale = attention_scale(shape.head_size);
    shape.q_stride = shape.kv_stride = attention_qkv_width(&shape);
    return shape;
}

/* Back ends assert this of each operation. */
static inline bool attention_shape_is_valid(const AttentionShape *shape) {
    return (shape->mask == ATTENTION_CAUSAL || !shape->window) && shape->scale > 0 &&
           shape->soft_cap >= 0 && shape->value_size > 0 &&
           !shape->longest_document == !shape->most_documents &&
           (shape->has_documents || !shape->most_documents) &&
           shape->q_stride >= shape->heads * shape->head_size &&
           shape->kv_stride >= shape->kv_heads * max64(shape->head_size, shape->value_size);
}

static inline bool shapes_equal(const AttentionShape *a, const AttentionShape *b) {
    return a->dtype == b->dtype && a->batch == b->batch && a->seq_len == b->seq_len &&
           a->heads == b->heads && a->kv_heads == b->kv_heads && a->head_size == b->head_size &&
           a->value_size == b->value_size && a->window == b->window && a->dropout == b->dropout &&
           a->has_documents == b->has_documents && a->longest_document == b->longest_document &&
           a->most_documents == b->most_documents && a->mask == b->mask && a->scale == b->scale &&
           a->soft_cap == b->soft_cap && a->q_stride == b->q_stride && a->kv_stride == b->kv_stride;
}

/* The first key in the window of the query at `position`. */
HOST_DEVICE int64_t attention_first_key(const AttentionShape *shape, int64_t position) {
    return shape->window ? max64(position - shape->window + 1, 0) : 0;
}

/* out = softmax(scale · q·kᵀ)·v over the keys that the mask leaves. The forward pass writes `out`
 * and `log_sum_exp`; the backward pass reads them and `d_out`, and writes d_q, d_k and d_v. The
 * three may lie in one buffer or apart, and what lies between their rows is left alone.
 *
 * A query sees no key outside its document. Dropout multiplies each probability by mask_factor(),
 * with the key's position, counted from the query's mask_origin(), as the column.
 * cuDNN draws other masks, which also depend on the shape, but repeat for the same arguments. */
typedef struct {
    AttentionShape shape;
    const void *q;         /* [batch · seq_len, heads · head_size] */
    const void *k, *v;     /* [batch · seq_len, kv_heads · head_size or value_size] */
    void *out;             /* [batch · seq_len, heads · value_size], dense */
    float *log_sum_exp;    /* [batch, heads, seq_len]: of the scaled and capped scores, in base e */
    const void *d_out;     /* like out */
    void *d_q, *d_k, *d_v; /* like q, k and v */
    MaskPlace place;
    Documents documents;
} Attention;

/* Points q, k and v into rows whose keys begin at column k, with the values after them, and their
 * gradients too unless `d_qkv` is NULL. */
static inline void attention_point_apart(Attention *op, const void *qkv, void *d_qkv, int64_t k) {
    const AttentionShape *shape = &op->shape;
    const int64_t v = k + shape->kv_heads * shape->head_size;
    op->q = qkv;
    op->k = dtype_at(shape->dtype, qkv, k);
    op->v = dtype_at(shape->dtype, qkv, v);
    op->d_q = d_qkv;
    op->d_k = d_qkv ? dtype_at(shape->dtype, d_qkv, k) : NULL;
    op->d_v = d_qkv ? dtype_at(shape->dtype, d_qkv, v) : NULL;
}

/* The same for packed rows. */
static inline void attention_point_into(Attention *op, const void *qkv, void *d_qkv) {
    attention_point_apart(op, qkv, d_qkv, op->shape.heads * op->shape.head_size);
}

/* The first key that a query sees. It never falls as the position rises. */
HOST_DEVICE int64_t attention_first_seen(const Attention *op, int64_t sequence, int64_t position) {
    return max64(attention_first_key(&op->shape, position),
                 document_start(&op->documents, sequence * op->shape.seq_len + position));
}

/* Past the last key that a query sees. Neither it nor the next two ever fall. */
HOST_DEVICE int64_t attention_keys_end(const Attention *op, int64_t sequence, int64_t position) {
    const int64_t length = op->shape.seq_len;
    if (op->shape.mask == ATTENTION_CAUSAL)
        return position + 1;
    return document_end(&op->documents, sequence * length + position, length);
}

/* The first query that sees a key. */
HOST_DEVICE int64_t attention_seen_from(const Attention *op, int64_t sequence, int64_t position) {
    if (op->shape.mask == ATTENTION_CAUSAL)
        return position;
    return document_start(&op->documents, sequence * op->shape.seq_len + position);
}

/* Past the last query that sees a key. */
HOST_DEVICE int64_t attention_seen_until(const Attention *op, int64_t sequence, int64_t position) {
    const AttentionShape *shape = &op->shape;
    int64_t end =
        document_end(&op->documents, sequence * shape->seq_len + position, shape->seq_len);
    return shape->window ? min64(position + shape->window, end) : end;
}

/* The same for one sequence's seq_len new tokens, at positions `first` onwards. Their keys and
 * values are copied to those rows of the KV cache, whose earlier rows hold the tokens before them.
 */
typedef struct {
    AttentionShape shape; /* causal, with a batch of 1, and no dropout or documents */
    int64_t first;
    const void *q;      /* [seq_len, heads · head_size] */
    const void *k, *v;  /* [seq_len, kv_heads · head_size or value_size] */
    void *cache;        /* [first + seq_len, attention_cache_width()]: keys, then values */
    void *out;          /* [seq_len, heads · value_size]; NULL only fills the cache */
    float *log_sum_exp; /* [heads, seq_len], with `out` */
} CachedAttention;

HOST_DEVICE int64_t attention_cache_width(const AttentionShape *shape) {
    return shape->kv_heads * (shape->head_size + shape->value_size);
}

/* A sink is one more score in each softmax of a head, which has no value.
 *
 * The forward pass follows attention's, and turns `out` and `log_sum_exp`, in place, into what they
 * are with the sinks. Attention's backward pass needs no more than those. The sinks' own reads them
 * too, and gives d_sinks = or += −Σ exp(sink − log_sum_exp) · d_out·out over the tokens. */
typedef struct {
    DType dtype, gradient_dtype; /* gradient_dtype is dtype or F32 */
    int64_t batch, seq_len, heads, value_size;
    const void *sinks;  /* [heads] */
    void *out;          /* [batch · seq_len, heads · value_size] */
    float *log_sum_exp; /* [batch, heads, seq_len] */
    const void *d_out;  /* like out */
    void *d_sinks;      /* [heads] of gradient_dtype */
    bool accumulate;
} AttentionSinks;

HOST_DEVICE float *sinks_log_sum_exp(const AttentionSinks *op, int64_t token, int64_t head) {
    return op->log_sum_exp + (token / op->seq_len * op->heads + head) * op->seq_len +
           token % op->seq_len;
}

/* log(exp(a) + exp(b)) */
HOST_DEVICE float log_add_exp(float a, float b) {
    return fmaxf(a, b) + log1pf(expf(-fabsf(a - b)));
}

/* What SwiGLU and its variants apply to the gate. Gelu, below, defines its two forms.
 * GATE_CLAMPED is gpt-oss's: g · σ(slope · g) · (u + 1), where g is the gate cut off above the
 * limit and u is up clamped to ±limit. The limit itself passes the gradient, and NaN stays NaN. */
typedef enum { GATE_SILU, GATE_GELU_ERF, GATE_GELU_TANH, GATE_CLAMPED } GateKind;
#define CLAMPED_GATE_LIMIT 7.0f
#define CLAMPED_GATE_SLOPE 1.702f

/* out = silu(gate) · up, or the like. The forward pass writes `out`; the backward pass reads
 * `d_out` and writes `d_gate_up`. With `writes_out` it also gives `out` again, with the forward
 * pass's bits and no amax, and `out` may be `d_out`. */
typedef struct {
    DType dtype;
    int64_t tokens, width;
    const void *gate_up; /* [tokens, 2 · width]: gate, then up */
    void *out;           /* [tokens, width] */
    const void *d_out;   /* [tokens, width] */
    void *d_gate_up;     /* [tokens, 2 · width]; may be gate_up */
    GateKind gate;
    float *amax; /* of what the pass writes */
    bool writes_out;
} Swiglu;

/* out = in · Φ(in), where Φ is the normal distribution function or, with tanh_form,
 * (1 + tanh(sqrt(2 / π) · (in + 0.044715 · in³))) / 2. The forward pass writes `out`; the backward
 * pass reads `d_out` and writes `d_in`, and with `writes_out` also `out`, as SwiGLU's does. */
typedef struct {
    DType dtype;
    int64_t count;
    bool tanh_form;
    const void *in;
    void *out;
    const void *d_out;
    void *d_in;  /* may be `in` or `d_out` */
    float *amax; /* of what the pass writes */
    bool writes_out;
} Gelu;
