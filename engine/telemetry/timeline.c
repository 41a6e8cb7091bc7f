#include "engine/telemetry/timeline.h"

#include <assert.h>

#include "base/clock.h"

/* With the ring full the host waits for the oldest mark, while the device has the work between all
 * the others to get on with. */
enum { RING = 1024 };

typedef struct Mark {
    Event *event;
    WorkSpan span; /* that begins here; no name where one ends */
    int64_t step;
    bool traced;
} Mark;

static void push(SpanStack *stack, OpenSpan span) {
    assert(stack->depth < MAX_SPAN_DEPTH);
    stack->spans[stack->depth++] = span;
}

static OpenSpan pop(SpanStack *stack) {
    assert(stack->depth > 0);
    return stack->spans[--stack->depth];
}

static Cost cost_within(const SpanStack *stack) {
    Cost cost = COST_UNSAID;
    for (int i = 0; i < stack->depth && cost != COST_NONE && cost != COST_BUBBLE; i++)
        if (stack->spans[i].span.cost != COST_UNSAID)
            cost = stack->spans[i].span.cost;
    return cost;
}

static Mark *oldest(const Track *track) {
    return track->read < track->written ? &track->marks[track->read % RING] : NULL;
}

/* Times are sums of short differences, because a GPU gives a difference in single precision. */
static void read_mark(Timeline *timeline, Stream stream) {
    Device *device = timeline->device;
    Track *track = &timeline->tracks[stream];
    const Mark *mark = &track->marks[track->read % RING];
    Event *before = track->read > 0 ? track->marks[(track->read - 1) % RING].event : NULL;
    double passed = before ? device->backend->event_seconds(device, before, mark->event) : 0;
    track->read++;
    track->time += passed;
    if (mark->traced && !track->aligned) {
        track->time = timeline->origin_time +
                      device->backend->event_seconds(device, timeline->origin, mark->event);
        track->aligned = true;
    }

    Cost cost = cost_within(&track->reading);
    if (stream == STREAM_COMPUTE && cost < COST_COUNT)
        timeline->seconds[mark->step % TIMELINE_STEPS][cost] += passed;
    if (mark->span.name) {
        push(&track->reading, (OpenSpan){.span = mark->span, .began = track->time});
        return;
    }
    OpenSpan ended = pop(&track->reading);
    if (mark->traced && timeline->trace)
        trace_add(timeline->trace, (int)stream, &ended.span, ended.began, track->time);
}

static void add_mark(Timeline *timeline, Stream stream, WorkSpan span, bool traced) {
    Device *device = timeline->device;
    Track *track = &timeline->tracks[stream];
    if (track->written - track->read == RING - 1) {
        (void)device_wait_event(device, oldest(track)->event); /* a failure sticks to the device */
        read_mark(timeline, stream);
    }
    Mark *mark = &track->marks[track->written++ % RING];
    *mark = (Mark){mark->event, span, timeline->step, traced};
    device->backend->record(device, stream, mark->event);
}

static double trace_time(const Timeline *timeline) {
    return clock_now() + timeline->clock_offset;
}

static void begin_span(SpanListener *listener, Stream stream, const WorkSpan *span) {
    Timeline *timeline = (Timeline *)listener;
    const Backend *backend = timeline->device->backend;
    bool traced = timeline->trace && timeline->step <= timeline->last_traced_step;
    bool marked = traced || (stream == STREAM_COMPUTE && span->cost != COST_UNSAID);
    push(&timeline->tracks[stream].queueing,
         (OpenSpan){*span, marked, traced, traced ? trace_time(timeline) : 0});
    if (backend->range_begin)
        backend->range_begin(trace_label(span).text);
    if (marked)
        add_mark(timeline, stream, *span, traced);
}

static void end_span(SpanListener *listener, Stream stream) {
    Timeline *timeline = (Timeline *)listener;
    const Backend *backend = timeline->device->backend;
    OpenSpan ended = pop(&timeline->tracks[stream].queueing);
    if (ended.marked)
        add_mark(timeline, stream, (WorkSpan){0}, ended.traced);
    if (backend->range_end)
        backend->range_end();
    if (ended.traced && timeline->trace)
        trace_add(timeline->trace, TRACE_HOST, &ended.span, ended.began, trace_time(timeline));
}

void timeline_lay_out(Timeline *timeline, bool traces, Arena *arena) {
    *timeline = (Timeline){.listener = {begin_span, end_span},
                           .device = arena->device,
                           .origin = traces ? arena_event(arena, true) : NULL};
    int streams = traces ? STREAM_COUNT : STREAM_COMPUTE + 1;
    Mark *marks =
        arena_take(arena, MEMORY_HOST, PURPOSE_DATA, (int64_t)sizeof(Mark) * streams * RING);
    for (int i = 0; marks && i < streams * RING; i++)
        marks[i] = (Mark){.event = arena_event(arena, true)};
    for (int stream = 0; marks && stream < streams; stream++)
        timeline->tracks[stream].marks = marks + (int64_t)stream * RING;
}

void timeline_free(Timeline *timeline) {
    if (timeline->device)
        timeline->device->spans = NULL;
}

void timeline_begin_step(Timeline *timeline, int64_t step) {
    timeline->device->spans = &timeline->listener;
    timeline->step = step;
    begin_span(&timeline->listener, STREAM_COMPUTE, &(WorkSpan){COST_UNSAID, "step", step});
}

void timeline_end_step(Timeline *timeline) {
    end_span(&timeline->listener, STREAM_COMPUTE);
    timeline->step++;
}

void timeline_take(Timeline *timeline, int64_t step, double seconds[COST_COUNT]) {
    const Track *track = &timeline->tracks[STREAM_COMPUTE];
    while (oldest(track) && oldest(track)->step <= step)
        read_mark(timeline, STREAM_COMPUTE);
    for (int cost = 0; cost < COST_COUNT; cost++) {
        seconds[cost] = timeline->seconds[step % TIMELINE_STEPS][cost];
        timeline->seconds[step % TIMELINE_STEPS][cost] = 0;
    }
}

/* The device's clock is tied to the host's on a stream that has little or nothing queued. */
Status timeline_begin_trace(Timeline *timeline, Trace *trace, double now, int64_t last_step) {
    Device *device = timeline->device;
    timeline->clock_offset = now - clock_now();
    device->backend->record(device, STREAM_UPLOAD, timeline->origin);
    TRY(device_wait_event(device, timeline->origin));
    timeline->origin_time = trace_time(timeline);
    timeline->trace = trace;
    timeline->last_traced_step = last_step;
    return OK;
}

Status timeline_end_trace(Timeline *timeline) {
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) {
        const Track *track = &timeline->tracks[stream];
        while (oldest(track) && oldest(track)->step <= timeline->last_traced_step) {
            TRY(device_wait_event(timeline->device, oldest(track)->event));
            read_mark(timeline, stream);
        }
    }
    timeline->trace = NULL;
    return OK;
}
