#include "data/chat/jinja/values/builder.h"

#include "base/numbers.h"
#include "base/unicode.h"

/* Gives NULL if the heap cannot afford it. */
static void *grown(Heap *heap, const void *old, int64_t count, int64_t capacity, int64_t size) {
    if (!heap_affords(heap, capacity, size))
        return NULL;
    void *larger = heap_take(heap, capacity * size);
    return old ? memcpy(larger, old, (size_t)(count * size)) : larger;
}

static void add_span(Builder *builder, Span span) {
    Span *last = builder->span_count > 0 ? &builder->spans[builder->span_count - 1] : NULL;
    if (last && last->origin == span.origin && last->end == span.start) {
        last->end = span.end;
        return;
    }
    if (builder->span_count == builder->span_capacity) {
        int64_t capacity = 4 * builder->span_count + 2;
        Span *spans =
            grown(builder->heap, builder->spans, builder->span_count, capacity, sizeof(Span));
        if (!spans)
            return;
        builder->spans = spans;
        builder->span_capacity = capacity;
    }
    builder->spans[builder->span_count++] = span;
}

/* Gives the place of the new bytes, or NULL. */
static char *extend(Builder *builder, int64_t bytes, int32_t origin) {
    if (!builder->data || bytes > builder->capacity - builder->bytes) {
        int64_t capacity = 2 * builder->bytes + bytes + 128;
        char *data = grown(builder->heap, builder->data, builder->bytes, capacity, 1);
        if (!data)
            return NULL;
        builder->data = data;
        builder->capacity = capacity;
    }
    if (origin != ORIGIN_TEMPLATE)
        add_span(builder, (Span){builder->bytes, builder->bytes + bytes, origin});
    builder->bytes += bytes;
    return builder->data + builder->bytes - bytes;
}

void builder_add(Builder *builder, const char *data, int64_t bytes, int32_t origin) {
    char *place = extend(builder, bytes, origin);
    if (place)
        memcpy(place, data, (size_t)bytes);
}

void builder_add_text(Builder *builder, const char *text, int32_t origin) {
    builder_add(builder, text, (int64_t)strlen(text), origin);
}

void builder_add_repeated(Builder *builder, char byte, int64_t count, int32_t origin) {
    char *place =
        count > 0 && heap_affords(builder->heap, count, 1) ? extend(builder, count, origin) : NULL;
    if (place)
        memset(place, byte, (size_t)count);
}

void builder_add_string(Builder *builder, Object string) {
    const String *own = string.string;
    int64_t offset = builder->bytes;
    builder_add(builder, own->data, own->bytes, own->span_count ? ORIGIN_TEMPLATE : string.origin);
    for (int64_t i = 0; i < own->span_count && heap_spend(builder->heap, 1); i++) {
        Span span = own->spans[i];
        add_span(builder, (Span){offset + span.start, offset + span.end, span.origin});
    }
}

Span string_run(Object string, int64_t start) {
    const String *own = string.string;
    if (own->span_count == 0)
        return (Span){start, own->bytes, string.origin};
    int64_t low = 0, high = own->span_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (own->spans[middle].end <= start)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == own->span_count)
        return (Span){start, own->bytes, ORIGIN_TEMPLATE};
    Span next = own->spans[low];
    return next.start <= start ? (Span){start, next.end, next.origin}
                               : (Span){start, next.start, ORIGIN_TEMPLATE};
}

void builder_add_part(Builder *builder, Object string, int64_t start, int64_t end) {
    while (start < end && heap_spend(builder->heap, 1)) {
        Span run = string_run(string, start);
        int64_t stop = min64(run.end, end);
        builder_add(builder, string.string->data + start, stop - start, run.origin);
        start = stop;
    }
}

void builder_add_escaped(Builder *builder, Object string, Escape *escape) {
    const String *own = string.string;
    int64_t done = 0;
    for (int64_t at = 0; at < own->bytes && !builder->heap->trouble;) {
        char room[16];
        int64_t start = at;
        const char *spelling = escape(utf8_next(own->data, &at), room);
        if (!spelling)
            continue;
        builder_add_part(builder, string, done, start);
        builder_add_text(builder, spelling, string_run(string, start).origin);
        done = at;
    }
    builder_add_part(builder, string, done, own->bytes);
}

Object builder_finish(const Builder *builder) {
    String *string = HEAP_NEW(builder->heap, String, 1);
    *string = (String){builder->data ? builder->data : "", builder->bytes, builder->spans,
                       builder->span_count};
    return (Object){.kind = KIND_STRING, .string = string};
}

Object string_part(Heap *heap, Object string, int64_t start, int64_t end) {
    const String *own = string.string;
    if (start == 0 && end == own->bytes)
        return string;
    Span run = string_run(string, start);
    Builder builder = {.heap = heap};
    if (end > run.end)
        builder_add_part(&builder, string, start, end);
    Object part = end > run.end ? builder_finish(&builder)
                                : object_string(heap, own->data + start, end - start, run.origin);
    part.safe = string.safe;
    return part;
}
