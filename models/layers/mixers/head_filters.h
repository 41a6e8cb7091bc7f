/* The weight of a depthwise convolution over a core's inputs, [channels, taps], for the channels of
 * this context rank. Those are not neighbours, and some are copies, so the weight is packed as the
 * inputs are, in SAVED_PACKED. With one context rank it is used where it lies. */
#pragma once

#include "models/layers/mixers/head_exchange.h"

typedef struct {
    const HeadExchange *exchange;
    int tensor;
    int parts; /* the first so many of the inputs, which have no gaps */
    int64_t taps;
} HeadFilters;

void head_filters_need_bytes(HeadFilters filters, int64_t bytes[SAVED_COUNT]);

/* It lasts until the next exchange. */
const void *head_filters_weight(HeadFilters filters, const Params *params, const Pass *pass,
                                const BlockBuffers *saved);
/* Between these two the convolution writes its gradient. Other ranks' channels get zeros, so a rank
 * with no heads calls them too. */
Gradient head_filters_open_gradient(HeadFilters filters, const Params *params, const Pass *pass,
                                    const BlockBuffers *saved);
void head_filters_close_gradient(HeadFilters filters, const Params *params, const Pass *pass,
                                 const BlockBuffers *saved);
