/* The probes that measure a CPU: a few operations in a job's own shapes, cut down to some
 * milliseconds each. This is only their arithmetic; probes.h runs them. */
#pragma once

#include "engine/plan/time/prices.h"
#include "engine/train/config.h"

typedef enum {
    PROBE_STATE,       /* the optimizer; it comes first, and so leaves the caches cold */
    PROBE_MATMUL,      /* a linear layer, forward and backward */
    PROBE_THIN_MATMUL, /* one with few outputs */
    PROBE_SWEEPS,      /* a gated activation, forward and backward */
    PROBE_ATTENTION,
    PROBE_DELTA,
    PROBE_LATENCY,   /* collectives of next to nothing */
    PROBE_BANDWIDTH, /* and of a unit's size */
    PROBE_COUNT,
} Probe;

typedef struct {
    StateSettings state; /* its types */
    int64_t elements;    /* of the state */
    int64_t tokens, in, out, thin_out;
    AttentionShape attention;
    DeltaShape delta; /* zeroed where the model has none */
    int64_t part;     /* the fp32 elements that each rank gives to a large collective */
} ProbeSizes;

/* How many collectives PROBE_LATENCY and PROBE_BANDWIDTH run. */
enum { SMALL_COLLECTIVES = 8, LARGE_COLLECTIVES = 2 };

static inline bool probe_has_master(const ProbeSizes *sizes) {
    return sizes->state.dtype != sizes->state.state_dtype;
}

/* For each of `copies` ranks that run them at once. */
ProbeSizes probe_sizes(const TrainerConfig *config, int copies);

/* What a probe does, as the time model counts it. */
typedef struct {
    int operations;
    Load load; /* of a collective, the bytes that it sends to each peer */
} ProbeWork;

ProbeWork probe_work(const ProbeSizes *sizes, Probe probe);
