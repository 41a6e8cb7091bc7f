/* The heuristics and the matmul.
 *
 * The heuristics offer several algorithms, which differ only in their simulated time. Each takes
 * every liberty that the preferences leave it: it relies on all the promised alignment, needs all
 * the allowed workspace, and rounds partial sums to the output's type unless that is excluded.
 */
#include <assert.h>

#include "tests/sim/core/call.h"
#include "tests/sim/core/counters.h"
#include "tests/sim/core/memory.h"
#include "tests/sim/core/poison.h"
#include "tests/sim/core/settings.h"
#include "tests/sim/cublaslt/library.h"
#include "tests/sim/cublaslt/problem.h"

enum {
    ALGORITHM_TAG = 0x414C474F,
    WORKSPACE_ALIGNMENT = 256,
    SCRIBBLED_BYTES = 16 * 1024, /* at the start of the workspace */
    VECTOR_BYTES = 16,
    SPLIT_MIN_K = 256,
};

typedef struct {
    uint64_t kind, workspace_bytes;
    uint32_t tag;
    uint32_t alignment[SIM_MATRICES];
    uint8_t stride_alignment[SIM_MATRICES];
    bool rounds_partial_sums;
    int place; /* among the heuristics' results */
} Algorithm;

static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t), "fits");

typedef struct {
    SimProblem problem;
    bool rounds_partial_sums, corrupt;
    void *workspace;
    int64_t workspace_bytes, milliseconds;
} QueuedMatmul;

static const char *const NAMES[SIM_MATRICES] = {"a matmul's A", "a matmul's B", "a matmul's C",
                                                "a matmul's D"};

static Algorithm choose(const SimProblem *problem, const SimPreference *preference) {
    uint32_t lossy = CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
    Algorithm algorithm = {
        .tag = ALGORITHM_TAG,
        .kind = problem->kind,
        .workspace_bytes = preference->workspace_bytes,
        .rounds_partial_sums = preference->reduction_schemes & lossy &&
                               preference->workspace_bytes > 0 && problem->gemm.k >= SPLIT_MIN_K &&
                               dtype_is_16_bit(problem->gemm.d.dtype),
    };
    for (int role = 0; role < SIM_MATRICES; role++) {
        int64_t stride = problem->ranges[role].stride;
        algorithm.alignment[role] = preference->alignment[role];
        algorithm.stride_alignment[role] =
            min64(min64(stride & -stride, VECTOR_BYTES), preference->alignment[role]);
    }
    return algorithm;
}

static int64_t least_alignment(const SimGemm *gemm, int role) {
    if (dtype_is_fp8(gemm->a.dtype))
        return SIM_FP8_ALIGNMENT;
    return dtype_size(role <= SIM_B ? gemm->a.dtype : gemm->d.dtype);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount) {
    SIM_LIBRARY_CALL(CUBLAS_STATUS_NOT_SUPPORTED);
    if (!sim_cublaslt_is_handle(lightHandle))
        return sim_refuse(CUBLAS_STATUS_NOT_INITIALIZED, "%s: no such handle", __func__);
    if (requestedAlgoCount <= 0 || !sim_descriptor_is(preference, SIM_PREFERENCE_TAG))
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: no preferences or no room", __func__);
    SimProblem problem;
    const cublasLtMatrixLayout_t layouts[] = {Adesc, Bdesc, Cdesc, Ddesc};
    cublasStatus_t status = sim_problem_read(__func__, operationDesc, layouts, &problem);
    if (status)
        return status;

    Algorithm algorithm = choose(&problem, (const SimPreference *)preference);
    for (int role = 0; role < SIM_MATRICES; role++)
        if (algorithm.alignment[role] < least_alignment(&problem.gemm, role))
            return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED,
                              "%s: %s is aligned to less than its type needs", __func__,
                              NAMES[role]);
    sim_counters.heuristic_queries++;
    *returnAlgoCount = (int)min64(requestedAlgoCount, SIM_ALGORITHMS);
    for (; algorithm.place < *returnAlgoCount; algorithm.place++) {
        cublasLtMatmulHeuristicResult_t *result = &heuristicResultsArray[algorithm.place];
        *result = (cublasLtMatmulHeuristicResult_t){
            .workspaceSize = algorithm.workspace_bytes,
            .wavesCount = 1,
        };
        memcpy(&result->algo, &algorithm, sizeof algorithm);
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t lightHandle,
                                       cublasLtMatmulDesc_t operationDesc,
                                       cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                       cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                       const cublasLtMatmulAlgo_t *algo,
                                       cublasLtMatmulHeuristicResult_t *result) {
    SIM_LIBRARY_CALL(CUBLAS_STATUS_NOT_SUPPORTED);
    if (!sim_cublaslt_is_handle(lightHandle))
        return sim_refuse(CUBLAS_STATUS_NOT_INITIALIZED, "%s: no such handle", __func__);
    SimProblem problem;
    const cublasLtMatrixLayout_t layouts[] = {Adesc, Bdesc, Cdesc, Ddesc};
    cublasStatus_t status = sim_problem_read(__func__, operationDesc, layouts, &problem);
    if (status)
        return status;
    Algorithm algorithm;
    memcpy(&algorithm, algo, sizeof algorithm);
    if (algorithm.tag != ALGORITHM_TAG || algorithm.kind != problem.kind)
        return CUBLAS_STATUS_INVALID_VALUE;
    result->workspaceSize = algorithm.workspace_bytes;
    result->state = CUBLAS_STATUS_SUCCESS;
    result->wavesCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

/* The second half of the sum is added to the stored first half. */
static void multiply_in_halves(SimGemm gemm) {
    int64_t k = gemm.k, half = k / 2;
    gemm.k = half;
    sim_gemm(&gemm);
    gemm.k = k - half;
    gemm.a.data = dtype_at(gemm.a.dtype, gemm.a.data, half * gemm.a.column_step);
    gemm.b.data = dtype_at(gemm.b.dtype, gemm.b.data, half * gemm.b.row_step);
    gemm.c = gemm.d;
    gemm.beta = 1;
    gemm.bias.data = NULL;
    sim_gemm(&gemm);
}

/* One matmul of a batch. */
static SimProblem part_of(const SimProblem *batch, int index) {
    SimProblem part = *batch;
    SimMatrix *const matrices[] = {&part.gemm.a, &part.gemm.b, &part.gemm.c, &part.gemm.d};
    for (int role = 0; role < SIM_MATRICES && index > 0; role++)
        matrices[role]->data =
            (void *)(part.ranges[role].start += index * batch->batch_bytes[role]);
    return part;
}

static bool run_matmul(void *payload) {
    const QueuedMatmul *matmul = payload;
    const SimProblem *problem = &matmul->problem;
    const SimGemm *gemm = &problem->gemm;
    sim_simulated_milliseconds += matmul->milliseconds;
    sim_poison(matmul->workspace, min64(matmul->workspace_bytes, SCRIBBLED_BYTES));
    for (int i = 0; i < problem->batches; i++) {
        const SimGemm part = part_of(problem, i).gemm;
        if (problem->gelu.in.data)
            sim_gelu_gemm(&part, &problem->gelu);
        else if (matmul->rounds_partial_sums)
            multiply_in_halves(part);
        else
            sim_gemm(&part);
    }
    if (matmul->corrupt) {
        double value = sim_matrix_get(&gemm->d, gemm->m - 1, gemm->n - 1);
        sim_matrix_set(&gemm->d, gemm->m - 1, gemm->n - 1, (float)sim_fault_spoil(value));
    }
    return true;
}

/* Without an algorithm, the library runs the heuristics with the default preferences. */
static Algorithm algorithm_of(const cublasLtMatmulAlgo_t *given, const SimProblem *problem,
                              size_t workspace_bytes) {
    SimPreference defaults = {
        .reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK,
        .workspace_bytes = workspace_bytes,
        .alignment = {256, 256, 256, 256},
    };
    Algorithm algorithm = choose(problem, &defaults);
    if (given)
        memcpy(&algorithm, given, sizeof algorithm);
    return algorithm;
}

static cublasStatus_t check_algorithm(const Algorithm *algorithm, const SimProblem *problem,
                                      SimRange workspace) {
    if (algorithm->tag != ALGORITHM_TAG || algorithm->kind != problem->kind)
        return sim_refuse(
            CUBLAS_STATUS_NOT_SUPPORTED,
            "cublasLtMatmul: the algorithm is not one for these types and transposes");
    for (int role = 0; role < SIM_MATRICES; role++)
        if (((uintptr_t)problem->ranges[role].start | (uintptr_t)problem->batch_bytes[role]) %
                    algorithm->alignment[role] !=
                0 ||
            problem->ranges[role].stride % algorithm->stride_alignment[role] != 0)
            return sim_refuse(CUBLAS_STATUS_NOT_SUPPORTED,
                              "cublasLtMatmul: %s is less aligned than the heuristics were told",
                              NAMES[role]);
    if (sim_settings.algorithm_times[algorithm->place] < 0)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if ((uint64_t)workspace.bytes < algorithm->workspace_bytes ||
        (uintptr_t)workspace.start % WORKSPACE_ALIGNMENT != 0)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE,
                          "cublasLtMatmul: the workspace is too small or not 256-byte aligned");
    return CUBLAS_STATUS_SUCCESS;
}

static SimRange bias_of(const SimGemm *gemm) {
    return sim_range(gemm->bias.data, gemm->bias.data ? gemm->m * dtype_size(gemm->bias.dtype) : 0);
}

static SimRange scale_of(const SimGemm *gemm, int role) {
    const float *scale = role == SIM_A ? gemm->a_scale : gemm->b_scale;
    return sim_range(scale, scale ? sizeof *scale : 0);
}

/* D may be C itself, laid out alike, and may meet nothing else. */
static void check_memory(const SimProblem *problem, bool reads_c, SimRange workspace) {
    SimRange c = problem->ranges[SIM_C], d = problem->ranges[SIM_D];
    bool in_place = memcmp(&c, &d, sizeof c) == 0;
    SimRange bias = bias_of(&problem->gemm);
    if (bias.start)
        sim_memory_require_device("cublasLtMatmul", "the bias", bias.start, bias.bytes);
    for (int role = SIM_A; role <= SIM_B; role++) {
        SimRange scale = scale_of(&problem->gemm, role);
        if (scale.start)
            sim_memory_require_device("cublasLtMatmul", "a scale", scale.start, scale.bytes);
    }
    if (workspace.bytes > 0)
        sim_memory_require_device("cublasLtMatmul", "the workspace", workspace.start,
                                  workspace.bytes);
    for (int role = 0; role < SIM_MATRICES; role++) {
        SimRange range = problem->ranges[role];
        if (role == SIM_C && (in_place || !reads_c))
            continue;
        sim_memory_require_device("cublasLtMatmul", NAMES[role], range.start,
                                  sim_range_extent(range));
        if (sim_ranges_overlap(range, workspace) || (role != SIM_D && sim_ranges_overlap(range, d)))
            sim_fatal("cublasLtMatmul: %s overlaps the result or the workspace", NAMES[role]);
    }
}

/* No result of a batch meets another, and GELU's input meets no other matrix. */
static void check_all_memory(const SimProblem *problem, SimRange workspace) {
    for (int i = 0; i < problem->batches; i++) {
        const SimProblem part = part_of(problem, i);
        check_memory(&part, problem->gemm.beta != 0, workspace);
        if (i > 0 && sim_ranges_overlap(part.ranges[SIM_D], problem->ranges[SIM_D]))
            sim_fatal("cublasLtMatmul: the results of a batch overlap");
    }
    SimRange in = sim_gelu_range(&problem->gemm, &problem->gelu);
    if (in.start)
        sim_memory_require_device("cublasLtMatmul", "GELU's input", in.start, sim_range_extent(in));
    for (int role = 0; role < SIM_MATRICES; role++)
        if (sim_ranges_overlap(in, problem->ranges[role]))
            sim_fatal("cublasLtMatmul: GELU's input overlaps %s", NAMES[role]);
}

/* Tells the race check of one matmul's four matrices, and gives their bytes. */
static int64_t declare_matrices(SimStream *stream, const SimProblem *part) {
    int64_t bytes = part->ranges[SIM_D].runs * part->ranges[SIM_D].bytes;
    for (int role = SIM_A; role <= (part->gemm.beta != 0 ? SIM_C : SIM_B); role++) {
        sim_races_read(stream, NAMES[role], part->ranges[role]);
        bytes += part->ranges[role].runs * part->ranges[role].bytes;
    }
    sim_races_write(stream, NAMES[SIM_D], part->ranges[SIM_D]);
    return bytes;
}

static void queue_matmul(SimStream *stream, const SimProblem *problem, const Algorithm *algorithm,
                         SimRange workspace) {
    *(QueuedMatmul *)sim_stream_add(stream, run_matmul, sizeof(QueuedMatmul)) = (QueuedMatmul){
        .problem = *problem,
        .rounds_partial_sums = algorithm->rounds_partial_sums,
        .corrupt = sim_fault_corrupts("cublasLtMatmul"),
        .workspace = (void *)workspace.start,
        .workspace_bytes = workspace.bytes,
        .milliseconds = sim_settings.algorithm_times[algorithm->place] +
                        (problem->gelu.in.data && sim_settings.gelu == SIM_GELU_SLOW),
    };
    SimRange in = sim_gelu_range(&problem->gemm, &problem->gelu);
    (problem->gelu.backward ? sim_races_read : sim_races_write)(stream, "GELU's input", in);
    int64_t bytes = in.runs * in.bytes;
    for (int i = 0; i < problem->batches; i++) {
        const SimProblem part = part_of(problem, i);
        bytes += declare_matrices(stream, &part);
    }
    SimRange bias = bias_of(&problem->gemm);
    sim_races_read(stream, "a matmul's bias", bias);
    bytes += bias.bytes;
    for (int role = SIM_A; role <= SIM_B; role++)
        sim_races_read(stream, "a matmul's scale", scale_of(&problem->gemm, role));
    sim_stream_label(stream, (SimLabel){SIM_WORK_COMPUTES, "cublasLtMatmul", bytes});
    sim_races_write(stream, "a matmul's workspace", workspace);
    sim_counters.matmuls++;
    sim_counters.matmuls_by_algorithm[algorithm->place]++;
    sim_streams_advance();
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc,
                              const void *B, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
    SIM_LIBRARY_CALL(CUBLAS_STATUS_EXECUTION_FAILED);
    if (!sim_cublaslt_is_handle(lightHandle))
        return sim_refuse(CUBLAS_STATUS_NOT_INITIALIZED, "%s: no such handle", __func__);
    if (sim_sticky_error)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    SimStream *queue = sim_stream_find(stream);
    if (!queue || !alpha || !beta)
        return sim_refuse(CUBLAS_STATUS_INVALID_VALUE, "%s: no stream or no scalar", __func__);
    SimProblem problem;
    const cublasLtMatrixLayout_t layouts[] = {Adesc, Bdesc, Cdesc, Ddesc};
    cublasStatus_t status = sim_problem_read(__func__, computeDesc, layouts, &problem);
    if (status)
        return status;

    SimGemm *gemm = &problem.gemm;
    gemm->alpha = *(const float *)alpha;
    gemm->beta = *(const float *)beta;
    problem.ranges[SIM_A].start = gemm->a.data = (void *)A;
    problem.ranges[SIM_B].start = gemm->b.data = (void *)B;
    problem.ranges[SIM_C].start = gemm->c.data = (void *)C;
    problem.ranges[SIM_D].start = gemm->d.data = D;

    SimRange scratch = sim_range(workspace, workspaceSizeInBytes);
    check_all_memory(&problem, scratch);
    Algorithm algorithm = algorithm_of(algo, &problem, workspaceSizeInBytes);
    status = check_algorithm(&algorithm, &problem, scratch);
    if (!status)
        queue_matmul(queue, &problem, &algorithm, scratch);
    return status;
}
