/* What a linear layer is made of, for linear.h and the modules under it. */
#pragma once

#include "models/layers/params.h"
#include "models/layers/rounded_input.h"

enum { MAX_LINEAR_PARTS = 6 };

/* One of the tensors that lie side by side in a layer, as Q, K and V do. */
typedef struct {
    int weight, bias;    /* the bias may be NO_TENSOR */
    int64_t first, rows; /* of the layer's outputs */
} LinearPart;

/* A is [rank, in], and B is [rows, rank]. For a fused matrix, B runs on through its parts. */
typedef struct {
    int a, b;
    int64_t first, rows;
} LoraPair;

typedef struct {
    LoraPair pairs[MAX_LINEAR_PARTS];
    int count;
    int64_t rank;
    int64_t first_column; /* of this tensor rank's inputs among all, which dropout goes by */
    int64_t first_low;    /* the widths of `low` in the unit's earlier layers */
    float scale;
    double dropout;
} Lora;

/* An adapter's own rows for some tokens, which replace those of a matrix over the vocabulary. Every
 * tensor rank holds them all, and uses those that fall in its part. */
typedef struct {
    const LoraConfig *lora; /* NULL where there are none */
    int tensor;             /* [tokens, hidden] */
    Box words;              /* this tensor rank's part of the matrix */
} TokenRows;

/* Among the layers of its block that a run in FP8 has in FP8. */
typedef struct {
    bool fits; /* it is one of them */
    int index;
    int64_t first_input; /* its first row of SAVED_FP8_INPUTS */
} Fp8Place;

/* This tensor rank's part of y = x · Wᵀ + bias. W is [out, in], and a row of x is in_stride long.
 */
typedef struct {
    LinearPart parts[MAX_LINEAR_PARTS];
    int part_count;
    int64_t in, out, in_stride;
    bool gives_fp32; /* y, but not its gradient; such a layer has no bias */
    InputRounding rounding;
    Lora lora;
    TokenRows token_rows;
    Fp8Place fp8;
} Linear;

static inline DType linear_result_dtype(const Linear *linear, const Pass *pass) {
    return linear->gives_fp32 ? DTYPE_F32 : pass->dtype;
}

static inline MatmulOperand activation_operand(const Pass *pass, const void *data, int64_t stride,
                                               bool transposed) {
    return (MatmulOperand){
        .data = data, .dtype = pass->dtype, .stride = stride, .transposed = transposed};
}

/* The operands of a matrix's gradient, d_yᵀ · x, which is [rows, columns]. */
typedef struct {
    int64_t tokens, rows, columns;
    const void *d_y, *x;
    int64_t d_y_stride, x_stride;
} Outer;

/* Does nothing for a matrix that is frozen. */
static inline void matrix_gradient(const Pass *pass, Gradient gradient, const Outer *outer) {
    if (!gradient.data)
        return;
    pass->device->backend->matmul(
        pass->device, &(Matmul){.m = outer->rows,
                                .n = outer->columns,
                                .k = outer->tokens,
                                .a = activation_operand(pass, outer->d_y, outer->d_y_stride, true),
                                .b = activation_operand(pass, outer->x, outer->x_stride, false),
                                .c = gradient.data,
                                .c_dtype = gradient.dtype,
                                .c_stride = outer->columns,
                                .accumulate = gradient.accumulate});
}
