/* Expert parallelism's all-to-alls: rows go to the ranks that hold their experts, and come back.
 *
 * A rank may be sent anything from no rows to nearly all of its group's, so they travel in rounds
 * of a fixed size. Take all the rows for a rank's experts in order of expert, then of sender: round
 * r is the r-th stretch of that. Every rank derives the same rounds from the same table of counts,
 * and rows land where the grouped matmuls want them.
 *
 * Rows travel on STREAM_EXCHANGE, so that one round is on its way while another is multiplied.
 * Every rank of the group makes the same calls, also for rounds in which it has no rows.
 */
#pragma once

#include "kernels/arena.h"
#include "shard/parallel/mesh.h"

/* Rounds that may be between their dispatch and their return at once. */
enum { ROUNDS_IN_FLIGHT = 2 };

typedef struct {
    const Mesh *mesh;
    int ranks, rank;
    int64_t experts, own_experts;  /* of a layer, and of those this rank's */
    int64_t round_rows, row_bytes; /* the most that a rank is sent in a round, and one's size */
    int32_t *gathered;             /* [ranks, experts] on the device */
    Transfer *transfers;           /* [2 · experts] */
    int32_t *sizes;                /* [own_experts] */
    Event *computed, *arrived[ROUNDS_IN_FLIGHT], *returned;
} ExpertParallel;

/* One round of one layer's exchange. */
typedef struct {
    const int32_t *counts; /* [ranks, experts] on the host: each rank's rows for each expert */
    int64_t index;
} Round;

/* This rank's experts in a round, from `first` on. Each is in some round, even with no rows. */
typedef struct {
    int64_t first, count;
    const int32_t *sizes; /* [count] of rows, valid until the next call */
    bool continues;       /* the first was in the round before too */
} RoundExperts;

void expert_parallel_lay_out(ExpertParallel *parallel, const Mesh *mesh, int64_t experts,
                             int64_t round_rows, int64_t row_bytes, Arena *arena);
/* Takes one that is zeroed too. */
void expert_parallel_free(ExpertParallel *parallel);

/* Starts to fill `counts`, in MEMORY_HOST, from each rank's own, [experts] on the device, as the
 * compute queued so far leaves those. They are there when `shared` is done. */
void expert_parallel_share_counts(const ExpertParallel *parallel, const int32_t *own,
                                  int32_t *counts, Event *shared);
/* One at least. */
int64_t expert_parallel_rounds(const ExpertParallel *parallel, const int32_t *counts);
RoundExperts expert_parallel_experts(const ExpertParallel *parallel, Round round);

/* Fills `received`, [round_rows], from every rank's `sorted`, which has its rows by expert. The
 * first round follows the compute queued so far, and the others only the returns. */
void expert_parallel_dispatch(const ExpertParallel *parallel, Round round, const void *sorted,
                              void *received);
/* After this, STREAM_COMPUTE sees all that the round has dispatched. */
void expert_parallel_await(const ExpertParallel *parallel, Round round);
/* The reverse of a dispatch. It follows the compute queued so far. */
void expert_parallel_return(const ExpertParallel *parallel, Round round, const void *results,
                            void *sorted);
/* After this, STREAM_COMPUTE sees all that has been returned. */
void expert_parallel_finish(const ExpertParallel *parallel);
