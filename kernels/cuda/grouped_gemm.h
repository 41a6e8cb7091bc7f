/* The grouped matmul, as a call of cuBLASLt for each group.
 *
 * One expert's matmul seldom fills a GPU, so the groups are dealt out to several streams, each with
 * its share of the workspace. These fork from the compute stream and join it again within the
 * operation. cuBLASLt 13.1 has no grouped matmul of its own, and cuDNN 9.19's has no weight
 * gradient.
 */
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device.h"

typedef struct GroupedGemm GroupedGemm;

/* Destroy it even if this fails. */
Status grouped_gemm_create(Device *device, cudaStream_t compute, GroupedGemm **made);
/* Accepts NULL. */
void grouped_gemm_destroy(GroupedGemm *grouped);

/* `workspace` is 256-byte aligned, and has MATMUL_WORKSPACE_BYTES. */
Status grouped_gemm_run(GroupedGemm *grouped, const GroupedMatmul *op, void *workspace);
