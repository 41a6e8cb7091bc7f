#include "data/sampling/example_batch.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum { TOKEN_ARRAYS = 3, EXAMPLE_ARRAYS = 2 };

static int64_t most_documents(const BatchFormat *format) {
    return format->samples * format->documents;
}

int64_t example_batch_bytes(const BatchFormat *format, int64_t seq_len) {
    int64_t documents = most_documents(format);
    return (TOKEN_ARRAYS * documents * seq_len + documents + 1 + EXAMPLE_ARRAYS * format->samples) *
           (int64_t)sizeof(int32_t);
}

ExampleBatch example_batch_make(const BatchFormat *format, int64_t seq_len) {
    int64_t tokens = most_documents(format) * seq_len;
    return (ExampleBatch){.format = *format,
                          .seq_len = seq_len,
                          .ids = NEW(int32_t, tokens),
                          .targets = NEW(int32_t, tokens),
                          .types = NEW(int32_t, tokens),
                          .bounds = NEW(int32_t, most_documents(format) + 1),
                          .labels = NEW(int32_t, format->samples),
                          .places = NEW(int32_t, format->samples)};
}

void example_batch_free(ExampleBatch *batch) {
    free(batch->ids);
    free(batch->targets);
    free(batch->types);
    free(batch->bounds);
    free(batch->labels);
    free(batch->places);
    *batch = (ExampleBatch){0};
}

static int64_t documents_of(const ExampleBatch *batch) {
    return batch->count * batch->format.documents;
}

Example example_batch_room(const ExampleBatch *batch) {
    int32_t used = batch->bounds[documents_of(batch)];
    return (Example){batch->ids + used, batch->targets + used, batch->types + used,
                     .label = NO_TARGET};
}

void example_batch_add(ExampleBatch *batch, const Example *example, int64_t place) {
    int32_t *bounds = batch->bounds + documents_of(batch);
    for (int i = 0; i < batch->format.documents; i++)
        bounds[i + 1] = bounds[i] + example->lengths[i];
    batch->labels[batch->count] = example->label;
    batch->places[batch->count++] = (int32_t)place;
}

static void fill(int32_t *array, int64_t start, int64_t end, int64_t value) {
    for (int64_t i = start; i < end; i++)
        array[i] = (int32_t)value;
}

static void copy_padded(int32_t *to, const int32_t *from, const LoadedBatch *size, int padding) {
    memcpy(to, from, (size_t)size->tokens * sizeof *to);
    fill(to, size->tokens, size->seq_len, padding);
}

static void mark_document(int32_t *to, int64_t length, Span document, int64_t sequence) {
    int64_t start = document.first, end = start + document.count;
    fill(to + LOADER_STARTS * length, start, end, start);
    fill(to + LOADER_ENDS * length, start, end, end);
    fill(to + LOADER_SEQUENCES * length, start, end, sequence);
}

LoadedBatch example_batch_write(const ExampleBatch *batch, int32_t *to) {
    const BatchFormat *format = &batch->format;
    const int32_t *bounds = batch->bounds;
    int64_t documents = documents_of(batch), tokens = bounds[documents];
    int64_t length = batch_padded(format, tokens);
    LoadedBatch size = {.seq_len = length, .samples = batch->count, .tokens = tokens};
    copy_padded(to + LOADER_INPUTS * length, batch->ids, &size, 0);
    copy_padded(to + LOADER_TARGETS * length, batch->targets, &size, NO_TARGET);
    copy_padded(to + LOADER_TYPES * length, batch->types, &size, 0);

    int32_t *labels = to + LOADER_LABELS * length;
    fill(labels, 0, length, NO_TARGET);
    for (int64_t i = 0; i < batch->count; i++)
        labels[bounds[i * format->documents]] = batch->labels[i];
    for (int64_t i = 0; i < documents; i++)
        mark_document(to, length, (Span){bounds[i], bounds[i + 1] - bounds[i]},
                      batch->places[i / format->documents] * (int64_t)format->documents +
                          i % format->documents);
    for (int64_t start = tokens; start < length; start += batch->seq_len)
        mark_document(to, length, (Span){start, min64(batch->seq_len, length - start)}, 0);

    int32_t *table = to + batch_table_offset(format, length);
    memcpy(table, bounds, (size_t)documents * sizeof *table);
    fill(table, documents, most_documents(format) + 1, tokens);
    return size;
}
