/* The router of a mixture of experts. It chooses experts for this tensor rank's own tokens, sorts
 * those choices by expert, and keeps the pass's RouterAccount. Padding is not routed.
 *
 * Its buffers are a block's, by Saved. The choices and their order are kept whatever else is
 * recomputed, so a second forward pass cannot break a tie the other way. */
#pragma once

#include "models/layers/linear.h"

typedef struct {
    int layer;
    ExpertSpec spec;
    Linear logits;            /* without its bias, which is added in fp32 */
    int bias, selection_bias; /* or NO_TENSOR */
    int scales;               /* of each expert's weights, likewise */
} Router;

/* Raises the sizes of the buffers that it uses, for `own` tokens of a micro-batch of that size. */
void router_need_bytes(const Router *router, const PassSize *size, int64_t own,
                       int64_t bytes[SAVED_COUNT]);

/* From x, [own, hidden], to SAVED_ROUTE_PLACES and SAVED_ROUTE_WEIGHTS. */
void router_forward(const Router *router, const Params *params, const Pass *pass, const void *x,
                    const BlockBuffers *saved);
/* The host waits until it knows how many rows the last router_forward() gave each expert. Work that
 * is queued between the two keeps the device busy meanwhile. If the device fails, there are none.
 */
void router_await_groups(const Router *router, const Pass *pass);
/* Those rows, from then until the pass's next micro-batch. */
RowGroups router_groups(const Router *router, const Pass *pass);
/* With expert parallelism, those of every rank of the group, [ranks, experts]. */
int32_t *router_counts(const Router *router, const Pass *pass);

/* The weights again, for the choices that were made. */
void router_recompute(const Router *router, const Params *params, const Pass *pass, const void *x,
                      const BlockBuffers *saved);
/* From the scratch's d_weights and the balance term to d_x, [own, hidden]. */
void router_backward(const Router *router, const Params *params, const Pass *pass, const void *x,
                     const BlockBuffers *saved, void *d_x);
