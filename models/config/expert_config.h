/* A mixture of experts, which takes the place of a block's MLP or runs beside it. */
#pragma once

#include "kernels/operations/routing.h"

/* With a count of 0 there is none. Every expert is a gated MLP. */
typedef struct {
    int64_t count, chosen; /* of the routed experts: all, and those that a token takes */
    int64_t width;         /* of each of them */
    int64_t shared_width;  /* of an expert that takes every token; 0 for none */
    int64_t shared_count;  /* that width in routed experts, for a family that gives it so */
    bool shared_gate;      /* its output is multiplied by σ(w · x) */
    bool bias;             /* of the router, and of the routed experts' matmuls */
    bool selection_bias;   /* a vector that never trains is added to the scores, only to choose */
    RouteRule route;
    /* They run beside the MLP. The router then has a norm of its own, and a factor for each
     * expert's weight; beside_mlp.h has the formula. */
    bool beside_mlp;
    double balance_coefficient;
} ExpertSpec;
