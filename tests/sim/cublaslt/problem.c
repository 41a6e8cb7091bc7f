#include "tests/sim/cublaslt/problem.h"

#include <inttypes.h>

#include "tests/sim/core/call.h"
#include "tests/sim/core/settings.h"

enum { OPERAND_KIND_BITS = 5, FIRST_SM_WITH_FP8 = 89, GELU_LEADING_MULTIPLE = 8 };

/* A matrix as the matmul sees it, after any transposition. */
typedef struct {
    SimMatrix matrix;
    SimRange range;
    int64_t rows, columns;
    uint32_t kind; /* of OPERAND_KIND_BITS */
} Operand;

static DType dtype_of(const char *function, uint32_t type) {
    switch (type) {
    case CUDA_R_32F: return DTYPE_F32;
    case CUDA_R_16BF: return DTYPE_BF16;
    case CUDA_R_16F: return DTYPE_F16;
    case CUDA_R_8F_E4M3: return DTYPE_E4M3;
    case CUDA_R_8F_E5M2: return DTYPE_E5M2;
    default: sim_fatal("%s: matrices of type %u are not modelled", function, type);
    }
}

static cublasStatus_t read_operand(const char *function, char name, const SimLayout *layout,
                                   bool transposed, Operand *operand) {
    if (!sim_descriptor_is(layout, SIM_LAYOUT_TAG))
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: %c has no layout", function, name);
    bool by_rows = layout->order == CUBLASLT_ORDER_ROW;
    if (!by_rows && layout->order != CUBLASLT_ORDER_COL)
        sim_fatal("%s: the order of %c is not modelled", function, name);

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

    DType dtype = dtype_of(function, layout->type);
    bool runs_are_rows = by_rows != transposed;
    *operand = (Operand){
        .matrix = {NULL, dtype, runs_are_rows ? leading : 1, runs_are_rows ? 1 : leading},
        .range = {NULL, run * dtype_size(dtype), runs, leading * dtype_size(dtype)},
        .rows = runs_are_rows ? runs : run,
        .columns = runs_are_rows ? run : runs,
        .kind = dtype << 2 | by_rows << 1 | transposed,
    };
    return CUBLAS_STATUS_SUCCESS;
}

static bool has_gelu(uint32_t epilogue) {
    return epilogue == CUBLASLT_EPILOGUE_GELU_AUX || epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS ||
           epilogue == CUBLASLT_EPILOGUE_DGELU;
}

static cublasStatus_t check_operation(const char *function, const SimOperation *operation) {
    if (!sim_descriptor_is(operation, SIM_OPERATION_TAG))
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: no operation descriptor", function);
    if ((uint32_t)operation->transform_a > CUBLAS_OP_C || operation->multiprocessors < 0 ||
        (uint32_t)operation->transform_b > CUBLAS_OP_C || operation->transform_c != CUBLAS_OP_N)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: a bad transform or SM count", function);
    if ((operation->epilogue != CUBLASLT_EPILOGUE_DEFAULT &&
         operation->epilogue != CUBLASLT_EPILOGUE_BIAS && !has_gelu(operation->epilogue)) ||
        operation->pointer_mode != CUBLASLT_POINTER_MODE_HOST)
        sim_fatal(
            "%s: epilogues other than a bias or GELU, and scalars on the device, are not modelled",
            function);
    return CUBLAS_STATUS_SUCCESS;
}

/* The documentation's conditions for Ada and Hopper, and the multiples of 16 that the library's own
 * messages and PyTorch ask of m and k. */
static cublasStatus_t read_fp8(const char *function, const SimOperation *operation,
                               SimProblem *problem) {
    SimGemm *gemm = &problem->gemm;
    if (dtype_is_fp8(gemm->d.dtype))
        sim_fatal("%s: an FP8 result is not modelled", function);
    if (sim_settings.sm_version < FIRST_SM_WITH_FP8)
        return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "%s: this GPU has no FP8", function);
    if (!dtype_is_fp8(gemm->b.dtype) ||
        (gemm->a.dtype == DTYPE_E5M2 && gemm->b.dtype == DTYPE_E5M2) ||
        gemm->c.dtype != gemm->d.dtype || operation->compute_type != CUBLAS_COMPUTE_32F ||
        operation->scale_type != CUDA_R_32F)
        return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "%s: no such combination of types",
                          function);
    if (gemm->a.column_step != 1 || gemm->b.row_step != 1)
        return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED, "%s: FP8 takes only the TN layout",
                          function);
    int64_t sizes = gemm->m | gemm->k;
    for (int role = 0; role < SIM_MATRICES; role++)
        sizes |= problem->ranges[role].stride;
    if (sizes % SIM_FP8_ALIGNMENT != 0)
        return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED,
                          "%s: with FP8, 16 must divide m, k and the leading dimensions' bytes",
                          function);
    gemm->bias.dtype = DTYPE_BF16; /* with an fp32 result too */
    gemm->a_scale = operation->a_scale;
    gemm->b_scale = operation->b_scale;
    return CUBLAS_STATUS_SUCCESS;
}

/* The documentation's table of types, as far as fp32, bf16 and fp16 go. */
static cublasStatus_t read_types(const char *function, const SimOperation *operation,
                                 SimGemm *gemm) {
    if (operation->a_scale || operation->b_scale || operation->fast_accumulation)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE,
                          "%s: scales and fast accumulation are for FP8 alone", function);
    bool supported = operation->scale_type == CUDA_R_32F && gemm->a.dtype == gemm->b.dtype &&
                     gemm->c.dtype == gemm->d.dtype &&
                     (gemm->d.dtype == DTYPE_F32 || gemm->d.dtype == gemm->a.dtype);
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

static cublasStatus_t read_batches(const char *function, const SimOperation *operation,
                                   const cublasLtMatrixLayout_t layouts[SIM_MATRICES],
                                   SimProblem *problem) {
    problem->batches = ((const SimLayout *)layouts[SIM_D])->batch_count;
    for (int role = 0; role < SIM_MATRICES; role++) {
        const SimLayout *layout = (const SimLayout *)layouts[role];
        if (layout->batch_count != problem->batches || layout->batch_count < 1)
            return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: the batch counts disagree",
                              function);
        problem->batch_bytes[role] =
            problem->batches > 1
                ? layout->batch_stride * dtype_size(dtype_of(function, layout->type))
                : 0;
    }
    if (problem->batches > 1 && operation->epilogue != CUBLASLT_EPILOGUE_DEFAULT)
        sim_fatal("%s: a batch with an epilogue is not modelled", function);
    return CUBLAS_STATUS_SUCCESS;
}

/* The header's conditions on GELU's input, which has D's type. */
static cublasStatus_t read_gelu(const char *function, const SimOperation *operation,
                                SimProblem *problem) {
    const SimGemm *gemm = &problem->gemm;
    const int64_t leading = operation->aux_leading_dimension;
    problem->gelu = (SimGelu){0};
    if (!has_gelu(operation->epilogue))
        return CUBLAS_STATUS_SUCCESS;
    if (dtype_is_fp8(gemm->a.dtype))
        sim_fatal("%s: GELU after FP8 is not modelled", function);
    if (!operation->aux || leading % GELU_LEADING_MULTIPLE != 0 || leading < gemm->m)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE,
                          "%s: no input for GELU, or a bad leading dimension", function);
    if (sim_settings.gelu == SIM_GELU_ABSENT || gemm->d.row_step != 1)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    problem->gelu = (SimGelu){{(void *)operation->aux, gemm->d.dtype, 1, leading},
                              operation->epilogue == CUBLASLT_EPILOGUE_DGELU};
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
    bool biased = details->epilogue & CUBLASLT_EPILOGUE_BIAS;
    problem->kind = ((uint64_t)details->epilogue << 8 | (uint32_t)details->compute_type) << 1 |
                    !!details->fast_accumulation;
    for (int role = 0; role < SIM_MATRICES; role++) {
        status = read_operand(function, "ABCD"[role], (const SimLayout *)layouts[role],
                              transposed[role], &operands[role]);
        if (status)
            return status;
        problem->ranges[role] = operands[role].range;
        problem->kind = problem->kind << OPERAND_KIND_BITS | operands[role].kind;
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
    if ((status = read_batches(function, details, layouts, problem)) ||
        (status = read_gelu(function, details, problem)))
        return status;
    if (dtype_is_fp8(a.matrix.dtype))
        return read_fp8(function, details, problem);
    return read_types(function, details, &problem->gemm);
}
