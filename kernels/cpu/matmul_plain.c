#include "kernels/cpu/matmul_plain.h"

#include "base/fp8.h"

static float element_of(DType dtype, const void *data, int64_t i) {
    if (dtype_is_fp8(dtype))
        return fp8_to_float(dtype, ((const Fp8 *)data)[i]);
    return dtype_get(dtype, data, i);
}

static float operand_at(const MatmulOperand *operand, int64_t row, int64_t column) {
    const int64_t stride = operand->stride;
    return element_of(operand->dtype, operand->data,
                      operand->transposed ? column * stride + row : row * stride + column);
}

void cpu_plain_matmul(const Matmul *op) {
    const float scale = matmul_scale(op);
#pragma omp parallel for collapse(2)
    for (int64_t row = 0; row < op->m; row++)
        for (int64_t column = 0; column < op->n; column++) {
            float sum = 0;
            for (int64_t i = 0; i < op->k; i++)
                sum += operand_at(&op->a, row, i) * operand_at(&op->b, i, column);
            void *c = dtype_at(op->c_dtype, op->c, row * op->c_stride + column);
            float value = scale * sum;
            if (op->accumulate)
                value += element_of(op->c_dtype, c, 0);
            dtype_from_floats(op->c_dtype, c, &value, 1);
        }
}
