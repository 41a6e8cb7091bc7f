/* What a masked-LM head does before its logits: norm(GELU(dense(x))), on a chunk of picked tokens.
 *
 * Every tensor rank computes all of it. Backward, each takes its own vocabulary's part of the
 * gradient through. That is linear, so the parts add up where the ranks sum them anyway: in the
 * input's gradient, and in that of a tensor which they all hold. */
#pragma once

#include "models/layers/feed_forward.h"
#include "models/layers/norm.h"

typedef struct {
    Linear dense; /* without parts, there is no transform */
    FeedForwardKind kind;
    Norm norm;

    void *raw, *activated, *out, *d_activated; /* [chunk, hidden] */
    float *scale;                              /* the norm's */
} Transform;

static inline bool transform_exists(const Transform *transform) {
    return transform->dense.part_count > 0;
}

Transform transform_declare(const Declaration *at);
void transform_lay_out(Transform *transform, DType dtype, int64_t chunk, Arena *arena);

/* From x, [rows, hidden], into `out`. */
void transform_forward(const Transform *transform, const Params *params, const Pass *pass,
                       int64_t rows, const void *x);
/* From the gradient of `out`, in its place, gives that of the dense layer's result. That layer's
 * own backward pass is the caller's. */
const void *transform_backward(const Transform *transform, const Params *params, const Pass *pass,
                               int64_t rows);
