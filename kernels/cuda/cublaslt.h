/* cuBLASLt, loaded when a GPU is first opened. Loading it takes a tenth of a second and 200 MiB,
 * which commands that need no GPU should not pay. */
#pragma once

#include <cublasLt.h>

#include "base/error.h"

// clang-format off
#define CUBLASLT_FUNCTIONS(X) \
    X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetStatusString) X(cublasLtGetVersion) \
    X(cublasLtMatmul) X(cublasLtMatmulAlgoCheck) X(cublasLtMatmulAlgoGetHeuristic) \
    X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
    X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) \
    X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatrixLayoutCreate) \
    X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute)
// clang-format on

typedef struct {
#define DECLARE(function) __typeof__(function) *(function);
    CUBLASLT_FUNCTIONS(DECLARE)
#undef DECLARE
} CublasLt;

/* Filled by cublaslt_load(), which one thread calls at a time. */
extern CublasLt blas;

Status cublaslt_load(void);
