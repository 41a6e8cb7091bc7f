/* The operations that take tokens to the experts that they choose, and back. operations.h's rules
 * hold. */
#pragma once

#include "kernels/operations.h"

enum { ROUTE_MAX_EXPERTS = 1024, ROUTE_MAX_GROUPS = 32 };

/* How a token's logits give its experts and their weights. */
typedef struct {
    bool sigmoid; /* each logit's sigmoid is its score, rather than the softmax of all */
    bool rescale; /* the chosen scores are divided by their sum */
    double scale; /* and then multiplied by this, which gives the weights */
    /* With sigmoid scores: the experts form equal groups of two or more, which rank by the sum of
     * their best two, and only the best `kept_groups` are chosen from. Both may be 0. */
    int64_t groups, kept_groups;
} RouteRule;
