#include "tests/sim/cublaslt/problem.h"

#include <inttypes.h>

#include "tests/sim/core/call.h"

/* A matrix as the matmul sees it, after any transposition. */
typedef struct {
    SimMatrix matrix;
    SimRange range;
    int64_t rows, columns;
    uint32_t kind; /* 3 bits */
} Operand;

static cublasStatus_t read_operand(const char *function, char name, const SimLayout *layout,
                                   bool transposed, Operand *operand) {
    if (!sim_descriptor_is(layout, SIM_LAYOUT_TAG))
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: %c has no layout", function, name);
    bool by_rows = layout->order == CUBLASLT_ORDER_ROW;
    if ((layout->type != CUDA_R_32F && layout->type != CUDA_R_16BF) || layout->batch_count != 1 ||
        (!by_rows && layout->order != CUBLASLT_ORDER_COL))
        sim_fatal("%s: the type, order or batch count of %c is not modelled", function, name);

    int64_t leading = layout->leading_dimension;
    if (layout->rows - 1 >= INT32_MAX || layout->columns - 1 >= INT32_MAX || leading > INT32_MAX)
        return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "%s: a size of %c is 0 or beyond int32_t",
                          function, name);
    int64_t run = (int64_t)(by_rows ? layout->columns : layout->rows);
    int64_t runs = (int64_t)(by_rows ? layout->rows : layout->columns);
    if (leading < run)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE,
                          "%s: the leading dimension of %c, %" PRId64 ", is less than %" PRId64,
                          function, name, leading, run);

    DType dtype = layout->type == CUDA_R_32F ? DTYPE_F32 : DTYPE_BF16;
    bool runs_are_rows = by_rows != transposed;
    *operand = (Operand){
        .matrix = {NULL, dtype, runs_are_rows ? leading : 1, runs_are_rows ? 1 : leading},
        .range = {NULL, run * dtype_size(dtype), runs, leading * dtype_size(dtype)},
        .rows = runs_are_rows ? runs : run,
        .columns = runs_are_rows ? run : runs,
        .kind = (dtype == DTYPE_F32) << 2 | by_rows << 1 | transposed,
    };
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t check_operation(const char *function, const SimOperation *operation) {
    if (!sim_descriptor_is(operation, SIM_OPERATION_TAG))
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: no operation descriptor", function);
    if ((uint32_t)operation->transform_a > CUBLAS_OP_C || operation->multiprocessors < 0 ||
        (uint32_t)operation->transform_b > CUBLAS_OP_C || operation->transform_c != CUBLAS_OP_N)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: a bad transform or SM count", function);
    if ((operation->epilogue != CUBLASLT_EPILOGUE_DEFAULT &&
         operation->epilogue != CUBLASLT_EPILOGUE_BIAS) ||
        operation->pointer_mode != CUBLASLT_POINTER_MODE_HOST)
        sim_fatal("%s: epilogues other than a bias, and scalars on the device, are not modelled",
                  function);
    return CUBLAS_STATUS_SUCCESS;
}

/* The documentation's table of types, as far as fp32 and bf16 go. */
static cublasStatus_t read_types(const char *function, const SimOperation *operation,
                                 SimGemm *gemm) {
    bool supported = operation->scale_type == CUDA_R_32F && gemm->a.dtype == gemm->b.dtype &&
                     gemm->c.dtype == gemm->d.dtype &&
                     (gemm->d.dtype == DTYPE_F32 || gemm->a.dtype == DTYPE_BF16);
    switch (operation->compute_type) {
    case CUBLAS_COMPUTE_32F:
    case CUBLAS_COMPUTE_32F_PEDANTIC: break;
    case CUBLAS_COMPUTE_32F_FAST_16F:
    case CUBLAS_COMPUTE_32F_FAST_TF32: gemm->dropped_bits = 13; break;
    case CUBLAS_COMPUTE_32F_FAST_16BF: gemm->dropped_bits = 16; break;
    default: supported = false;
    }
    if (!supported || (gemm->dropped_bits && gemm->a.dtype != DTYPE_F32))
        return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "%s: no such combination of types",
                          function);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t sim_problem_read(const char *function, cublasLtMatmulDesc_t operation,
                                const cublasLtMatrixLayout_t layouts[SIM_MATRICES],
                                SimProblem *problem) {
    const SimOperation *details = (const SimOperation *)operation;
    cublasStatus_t status = check_operation(function, details);
    if (status)
        return status;
    bool transposed[SIM_MATRICES] = {
        [SIM_A] = (details->transform_a != CUBLAS_OP_N) != sim_fault_transposes("a"),
        [SIM_B] = (details->transform_b != CUBLAS_OP_N) != sim_fault_transposes("b"),
    };

    Operand operands[SIM_MATRICES];
    bool biased = details->epilogue == CUBLASLT_EPILOGUE_BIAS;
    problem->kind = (uint32_t)details->compute_type << 1 | biased;
    for (int role = 0; role < SIM_MATRICES; role++) {
        status = read_operand(function, "ABCD"[role], (const SimLayout *)layouts[role],
                              transposed[role], &operands[role]);
        if (status)
            return status;
        problem->ranges[role] = operands[role].range;
        problem->kind = problem->kind << 3 | operands[role].kind;
    }

    Operand a = operands[SIM_A], b = operands[SIM_B], c = operands[SIM_C], d = operands[SIM_D];
    if (a.rows != d.rows || b.columns != d.columns || a.columns != b.rows || c.rows != d.rows ||
        c.columns != d.columns)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE,
                          "%s: the shapes disagree: [%ld, %ld] · [%ld, %ld] + [%ld, %ld] is not "
                          "[%ld, %ld]",
                          function, a.rows, a.columns, b.rows, b.columns, c.rows, c.columns, d.rows,
                          d.columns);
    problem->gemm = (SimGemm){
        .m = d.rows,
        .n = d.columns,
        .k = a.columns,
        .a = a.matrix,
        .b = b.matrix,
        .c = c.matrix,
        .d = d.matrix,
    };
    if (biased && (!details->bias || d.matrix.row_step != 1))
        return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "%s: no bias, or D is stored by rows",
                          function);
    if (biased)
        problem->gemm.bias = (SimMatrix){(void *)details->bias, d.matrix.dtype, 1, 0};
    return read_types(function, details, &problem->gemm);
}
