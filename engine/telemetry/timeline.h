/* Where one rank's time goes.
 *
 * The timeline listens to the device's spans, and records a timed event at each edge. The events
 * are read once their step has ended, so the device never waits for a reading. Outside a profile
 * only the compute stream's spans that have a cost get events. All spans become profiler ranges.
 */
#pragma once

#include "engine/telemetry/trace.h"
#include "kernels/arena.h"

enum { MAX_SPAN_DEPTH = 8, TIMELINE_STEPS = 4 /* more than are ever queued and not yet taken */ };

typedef struct {
    WorkSpan span;
    bool marked, traced;
    double began;
} OpenSpan;

typedef struct {
    OpenSpan spans[MAX_SPAN_DEPTH];
    int depth;
} SpanStack;

/* One stream's marks, in a ring. The last one read is kept, to measure the next from. */
typedef struct {
    struct Mark *marks;
    int64_t written, read;
    SpanStack queueing, reading;
    double time; /* of the last mark read; in the trace's seconds once `aligned` */
    bool aligned;
} Track;

typedef struct {
    SpanListener listener;
    Device *device;
    Track tracks[STREAM_COUNT];
    int64_t step; /* that new marks belong to */
    double seconds[TIMELINE_STEPS][COST_COUNT];

    Trace *trace; /* NULL unless a profile is being taken */
    int64_t last_traced_step;
    Event *origin;
    double origin_time, clock_offset; /* in the trace's seconds; those less clock_now() */
} Timeline;

/* With `traces` it has room for a profile. It must then stay where it is. */
void timeline_lay_out(Timeline *timeline, bool traces, Arena *arena);
/* Stops listening. */
void timeline_free(Timeline *timeline);

/* Listening starts with the first of these. What is queued after a step's end belongs to the next.
 */
void timeline_begin_step(Timeline *timeline, int64_t step);
void timeline_end_step(Timeline *timeline);
/* Once for each step, when the compute stream has passed its end. */
void timeline_take(Timeline *timeline, int64_t step, double seconds[COST_COUNT]);

/* Sends all spans from now to the end of `last_step` to `trace`, whose time is `now` at this call.
 */
Status timeline_begin_trace(Timeline *timeline, Trace *trace, double now, int64_t last_step);
/* Waits for the traced work, and writes the rest of it. */
Status timeline_end_trace(Timeline *timeline);
