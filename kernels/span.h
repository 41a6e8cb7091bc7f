/* Named stretches of a stream's work, for whoever times or profiles the device. Spans nest, on each
 * stream by itself. They cost nothing while nobody listens, and never change what is computed. */
#pragma once

#include "kernels/device.h"

/* What the compute stream's time goes to, when a span is the innermost that says. */
typedef enum {
    COST_FORWARD,
    COST_BACKWARD,
    COST_COMMUNICATION, /* the compute stream is in a collective, or waits for one */
    COST_OPTIMIZER,
    COST_DATA,
    COST_SAVING,
    COST_BUBBLE, /* it waits for another stage of a pipeline, whatever the spans within say */
    COST_COUNT,
    COST_UNSAID, /* the span only names its work in a profile */
    COST_NONE,   /* neither the span nor any within it is part of a step */
} Cost;

enum { NO_INDEX = -1 };

typedef struct {
    Cost cost;
    const char *name; /* a literal */
    int64_t index;    /* such as a block's, shown after the name; or NO_INDEX */
} WorkSpan;

struct SpanListener {
    void (*begin)(SpanListener *listener, Stream stream, const WorkSpan *span);
    void (*end)(SpanListener *listener, Stream stream);
};

static inline void span_begin_at(Device *device, Stream stream, WorkSpan span) {
    if (device->spans)
        device->spans->begin(device->spans, stream, &span);
}

static inline void span_end_at(Device *device, Stream stream) {
    if (device->spans)
        device->spans->end(device->spans, stream);
}

/* The same on STREAM_COMPUTE. */

static inline void span_begin(Device *device, Cost cost, const char *name) {
    span_begin_at(device, STREAM_COMPUTE, (WorkSpan){cost, name, NO_INDEX});
}

static inline void span_begin_numbered(Device *device, const char *name, int64_t index) {
    span_begin_at(device, STREAM_COMPUTE, (WorkSpan){COST_UNSAID, name, index});
}

static inline void span_end(Device *device) {
    span_end_at(device, STREAM_COMPUTE);
}
