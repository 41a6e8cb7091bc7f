#include "kernels/cpu/matmul_router.h"

#include <assert.h>

#include "kernels/cpu/fp8_matmul.h"
#include "kernels/cpu/matmul_plain.h"
#include "kernels/cpu/padded_groups.h"

/* The rows that groups must average to go to oneDNN, which pads each group and has the threads meet
 * after each. In fp32 that pays only for large groups, but Intel's matrix unit is several times
 * faster than our kernels. */
enum { FEWEST_ROWS_IN_F32 = 1024, FEWEST_ROWS_IN_BF16 = 32 };
/* At this depth 16 results take 16 cycles in fp32 vectors, and so do 128 bytes beyond the cache. */
enum { SHALLOW_DEPTH = 32 };

int64_t matmul_router_own_bytes(const Workload *workload) {
    return max64(workload->has_groups ? PADDED_GROUPS_BYTES : 0,
                 workload->fp8 ? FP8_MATMUL_BYTES : 0);
}

int64_t matmul_router_scratch_bytes(const CpuInstructions *instructions, int threads) {
    int64_t bytes = 0;
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F16; dtype++)
        bytes = max64(bytes, cpu_gemms_for(instructions, dtype)->matmul_scratch_bytes(threads));
    return bytes;
}

Status matmul_router_open(MatmulRouter *router, Device *device,
                          const CpuInstructions *instructions) {
    *router = (MatmulRouter){.device = device, .instructions = instructions};
    TRY(onednn_open(instructions->limit, &router->onednn));
    router->onednn_takes_bf16 =
        instructions->vectors == CPU_ISA_AVX512 && !instructions->paired &&
        (onednn_has_amx() || (onednn_has_bf16() && !instructions->slow_bf16_vectors));
    return OK;
}

void matmul_router_close(MatmulRouter *router) {
    onednn_close(router->onednn);
}

void matmul_router_prepare(MatmulRouter *router, const Workload *workload, void *own,
                           void *scratch) {
    router->padding_room = workload->has_groups ? own : NULL;
    router->fp8_room = workload->fp8 ? own : NULL;
    router->scratch = scratch;
}

/* With AVX2 our kernels are the faster in fp32 too. oneDNN 2 has no fp16 on a CPU. */
static bool onednn_takes(const MatmulRouter *router, DType dtype) {
    return dtype == DTYPE_F32 ? router->instructions->vectors != CPU_ISA_AVX2
                              : dtype == DTYPE_BF16 && router->onednn_takes_bf16;
}

static bool has_gaps(const Matmul *op) {
    return op->a.stride != (op->a.transposed ? op->m : op->k) ||
           op->b.stride != (op->b.transposed ? op->k : op->n) || op->c_stride != op->n;
}

/* oneDNN 2's fastest kernels take only dense matrices. Its others write a bf16 result to an fp32
 * copy first, and for a shallow matmul, such as LoRA's into some columns of a fused layer, that
 * traffic takes longer than our kernels' arithmetic. */
static bool is_shallow_with_gaps(const Matmul *op) {
    return op->c_dtype == DTYPE_BF16 && op->k <= SHALLOW_DEPTH && has_gaps(op);
}

void matmul_router_run(MatmulRouter *router, const Matmul *op) {
    if (matmul_is_fp8(op)) {
        cpu_fp8_matmul(router->device, router->instructions->kernels, op, router->fp8_room);
        return;
    }
    if (!matmul_is_tuned(op)) {
        cpu_plain_matmul(op);
        return;
    }
    bool ran = false;
    if (onednn_takes(router, op->a.dtype) && !is_shallow_with_gaps(op))
        device_fail(router->device, onednn_matmul(router->onednn, op, &ran));
    if (!ran)
        cpu_gemms_for(router->instructions, op->a.dtype)->matmul(op, router->scratch);
}

void matmul_router_run_grouped(MatmulRouter *router, const GroupedMatmul *op) {
    assert(matmul_is_tuned(&op->matmul));
    const DType dtype = op->matmul.a.dtype;
    if (router->padding_room && onednn_takes(router, dtype) &&
        padded_groups_suit(op, dtype == DTYPE_F32 ? FEWEST_ROWS_IN_F32 : FEWEST_ROWS_IN_BF16))
        padded_groups_multiply(router->device, op, router->padding_room);
    else
        cpu_gemms_for(router->instructions, dtype)->grouped_matmul(op, router->scratch);
}
