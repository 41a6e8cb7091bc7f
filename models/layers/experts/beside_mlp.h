/* Experts that run beside a block's MLP. With x the stream, the branch is
 *
 *     norm(the MLP's result) + norm(experts(norm(x))), routed by norm(x) / √hidden,
 *
 * with four norms of its own. It runs on a tensor rank's own tokens, so all that it takes and gives
 * is [own, hidden]. Its buffers are a block's, by Saved, and the pass's `output`. */
#pragma once

#include "models/layers/experts/experts.h"

typedef struct {
    Norm router_norm, experts_norm, experts_post_norm, mlp_post_norm;
} BesideMlp;

BesideMlp beside_mlp_declare(const BlockScope *scope);
/* Raises the sizes of the buffers that it uses; `own_bytes` is that of the stream for `own` tokens.
 */
void beside_mlp_need_bytes(const BesideMlp *beside, int64_t own, int64_t own_bytes,
                           int64_t bytes[SAVED_COUNT]);

/* All that a pass over it takes. The stream is SAVED_MIDDLE. */
typedef struct {
    const BesideMlp *norms;
    const Experts *experts;
    const Params *params;
    const Pass *pass;
    const BlockBuffers *saved;
} BesideMlpPass;

/* Turns the MLP's result, this rank's rows of the scratch's `exchange`, into the branch. */
void beside_mlp_forward(const BesideMlpPass *at, bool again);
/* From the branch's gradient, in the pass's `output`, adds the experts' part to the stream's,
 * `d_own`. Gives the gradient of the MLP's result as post_norm_backward() does. */
const void *beside_mlp_backward(const BesideMlpPass *at, void *d_own);
