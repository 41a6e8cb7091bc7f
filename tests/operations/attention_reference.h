/* Attention in double precision, with a bound on each result's error. */
#pragma once

#include "tests/operations/documents.h"

enum { Q, K, V, PARTS };

typedef struct {
    Buffer *in[PARTS], *d_in[PARTS]; /* with packed rows, the same buffer three times */
    int64_t first[PARTS];            /* where each starts in its buffer */
    Buffer *out, *log_sum_exp, *d_out;
    AttentionShape shape; /* of one repeat */
    Attention op;
    double *factors; /* of dropout, if any: [batch, heads, seq_len, seq_len] */
    CaseDocuments documents;
} Operands;

static inline int64_t stride_of(const AttentionShape *shape, int part) {
    return part == Q ? shape->q_stride : shape->kv_stride;
}

static inline int64_t columns_of(const AttentionShape *shape, int part) {
    return (part == Q ? shape->heads : shape->kv_heads) *
           (part == V ? shape->value_size : shape->head_size);
}

static inline int64_t out_columns(const AttentionShape *shape) {
    return shape->heads * shape->value_size;
}

/* Where a token's row of q, k or v lies in its buffer, and its gradient in that one's. */
static inline int64_t row_of(const Operands *o, int part, int64_t token) {
    return o->first[part] + token * stride_of(&o->shape, part);
}

/* Where one query's vectors lie; the keys and values are those of position 0. */
typedef struct {
    int64_t query, key, value, out, log_sum_exp;
} Offsets;

Offsets offsets_of(const Operands *o, int64_t row, int64_t head, int64_t t);

/* The first position that the query at `t` attends to. */
int64_t first_seen(const Operands *o, int64_t row, int64_t t);
int64_t keys_end(const Operands *o, int64_t row, int64_t t); /* past the last that it sees */

/* `statistic` is where the query's log-sum-exp goes. */
void expect_attention_forward(const Operands *o, int64_t row, int64_t head, int64_t t,
                              int64_t statistic);
void expect_attention_backward(const Operands *o);
