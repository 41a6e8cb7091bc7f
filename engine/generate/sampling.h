/* Picks the next token from its logits. */
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef struct {
    double temperature; /* 0 takes the likeliest token, and of equals the lowest id */
    double top_p;       /* after the temperature: the fewest tokens that are this likely together */
} Sampling;

/* `uniform` is from [0, 1). Fails if the logits are not finite. */
Status sampling_choose(Sampling sampling, const float *logits, int32_t classes, double uniform,
                       int32_t *token);
