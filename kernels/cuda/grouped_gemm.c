#include "kernels/cuda/grouped_gemm.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cuda/common/kernels.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/status.h"

/* A matmul of fewer rows than a tile has takes as long as a whole tile. */
enum { LANES = 4, TILE_ROWS = 128 };

/* The first lane is the compute stream, and its event is the fork. */
struct GroupedGemm {
    GemmCache *cache;
    cudaStream_t streams[LANES];
    cudaEvent_t events[LANES];
};

Status grouped_gemm_create(Device *device, cudaStream_t compute, GroupedGemm **made) {
    GroupedGemm *grouped = *made = NEW(GroupedGemm, 1);
    int least, greatest;
    TRY(cuda_status(cudaDeviceGetStreamPriorityRange(&least, &greatest),
                    "cudaDeviceGetStreamPriorityRange"));
    grouped->streams[0] = compute;
    for (int lane = 1; lane < LANES; lane++)
        TRY(cuda_status(
            cudaStreamCreateWithPriority(&grouped->streams[lane], cudaStreamNonBlocking, least),
            "cudaStreamCreateWithPriority"));
    for (int lane = 0; lane < LANES; lane++)
        TRY(cuda_status(cudaEventCreateWithFlags(&grouped->events[lane], cudaEventDisableTiming),
                        "cudaEventCreateWithFlags"));
    return gemm_cache_create(device, compute, &grouped->cache);
}

void grouped_gemm_destroy(GroupedGemm *grouped) {
    if (!grouped)
        return;
    gemm_cache_destroy(grouped->cache);
    for (int lane = 0; lane < LANES; lane++) {
        if (grouped->events[lane])
            (void)cudaEventDestroy(grouped->events[lane]);
        if (lane > 0 && grouped->streams[lane])
            (void)cudaStreamDestroy(grouped->streams[lane]);
    }
    free(grouped);
}

static Status record(const GroupedGemm *grouped, int lane) {
    return cuda_status(cudaEventRecord(grouped->events[lane], grouped->streams[lane]),
                       "cudaEventRecord");
}

static Status wait_for_lane(const GroupedGemm *grouped, int waiting, int lane) {
    return cuda_status(cudaStreamWaitEvent(grouped->streams[waiting], grouped->events[lane], 0),
                       "cudaStreamWaitEvent");
}

static int least_loaded(const int64_t tiles[LANES]) {
    int least = 0;
    for (int lane = 1; lane < LANES; lane++)
        least = tiles[lane] < tiles[least] ? lane : least;
    return least;
}

/* Every lane has as much workspace, so a group's bits do not depend on which it takes. */
static Status run_group(const GroupedGemm *grouped, const Matmul *part, const void *bias, int lane,
                        char *workspace) {
    const int64_t share = MATMUL_WORKSPACE_BYTES / LANES;
    if (part->k > 0)
        return gemm_cache_run_group(
            grouped->cache, part, bias,
            &(GemmLane){grouped->streams[lane], workspace + lane * share, share});
    launch_plain_matmul(grouped->streams[lane], part); /* which writes zeros */
    return OK;
}

Status grouped_gemm_run(GroupedGemm *grouped, const GroupedMatmul *op, void *workspace) {
    assert(matmul_is_tuned(&op->matmul));
    int64_t tiles[LANES] = {0};
    TRY(record(grouped, 0));
    for (int64_t group = 0, first = 0; group < op->groups.count;
         first += op->groups.sizes[group++]) {
        if (!grouped_matmul_writes(op, group))
            continue;
        const int lane = least_loaded(tiles);
        if (lane > 0 && tiles[lane] == 0)
            TRY(wait_for_lane(grouped, lane, 0));
        tiles[lane] += 1 + op->groups.sizes[group] / TILE_ROWS;
        const Matmul part = grouped_matmul_part(op, group, first);
        TRY(run_group(grouped, &part, grouped_matmul_bias(op, group), lane, workspace));
    }
    for (int lane = 1; lane < LANES && tiles[lane] > 0; lane++) {
        TRY(record(grouped, lane));
        TRY(wait_for_lane(grouped, 0, lane));
    }
    return OK;
}
