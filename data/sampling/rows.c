#include "data/sampling/rows.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/random.h"

enum { READ_DOCUMENTS = 16 };

static Status refuse_empty(const Rows *rows, bool whole) {
    const char *name = rows->dataset->name, *part = whole ? "" : "this part of ";
    if (rows->packing.emptied_count > 0)
        return fail(ERROR_INPUT,
                    "no example of %s%s has a target within --seq-len %lld, so there is nothing to "
                    "train on; the longest of the %lld needs --seq-len %lld",
                    part, name, (long long)rows->settings.seq_len,
                    (long long)rows->packing.emptied_count, (long long)rows->packing.longest);
    if (rows->dataset->masked)
        return fail(ERROR_INPUT, "%s%s has no example of two tokens or more", part, name);
    return fail(ERROR_INPUT, "%s%s has %lld tokens, and one sample of --seq-len %lld needs %lld",
                part, name, (long long)rows->part.count, (long long)rows->settings.seq_len,
                (long long)rows->settings.seq_len + 1);
}

Status rows_check_packing(const Dataset *datasets, int count, bool unpacked) {
    for (int i = 0; i < count; i++)
        if (!unpacked || datasets[i].masked)
            return OK;
    return fail(ERROR_INPUT,
                "--packing off is for examples, such as chats, and has no effect on %s, which is a "
                "stream of tokens; --document-mask on keeps a stream's documents apart",
                datasets[0].name);
}

static Status open_packing(Rows *rows) {
    const char *outer = memory_note_reading(rows->dataset->name);
    Status status = packing_open(rows->dataset, rows->part, rows->settings.seq_len,
                                 rows->settings.unpacked, &rows->packing);
    memory_note_reading(outer);
    return dataset_check(rows->dataset, status, NULL);
}

Status rows_open(Dataset *dataset, const RowSettings *settings, Rows *rows) {
    int64_t size = dataset->masked ? dataset->documents : dataset->tokens;
    int64_t first = llround(settings->from * (double)size),
            end = llround(settings->to * (double)size);
    *rows = (Rows){.dataset = dataset,
                   .settings = *settings,
                   .part = {first, end - first},
                   .fingerprint = dataset->fingerprint};
    bool whole = rows->part.count == size;
    if (!whole)
        rows->fingerprint =
            random_bits(random_bits(rows->fingerprint, (uint64_t)first), (uint64_t)end);
    if (dataset->masked)
        TRY(open_packing(rows));
    rows->count =
        dataset->masked ? rows->packing.rows : max64(rows->part.count - 1, 0) / settings->seq_len;
    if (rows->count == 0)
        return refuse_empty(rows, whole);
    if (settings->separate && dataset->documents == 0)
        return fail(ERROR_INPUT,
                    "--document-mask on needs the documents' boundaries, which %s does not store; "
                    "'tessera prepare' does",
                    dataset->name);
    rows->tokens = NEW(int32_t, settings->seq_len + 1);
    return OK;
}

Status rows_open_examples(Dataset *dataset, ExampleSource examples, const RowSettings *settings,
                          Rows *rows) {
    *rows = (Rows){.dataset = dataset, .settings = *settings, .examples = examples};
    ExampleCut cut = {settings->seq_len, settings->from, settings->to};
    TRY(examples.reader->cut(examples.state, &cut, &rows->census));
    assert(rows->census.count > 0);
    rows->count = rows->census.count;
    double length = rows->census.mean_length > 0 ? rows->census.mean_length : (double)cut.seq_len;
    rows->part.count = (int64_t)ceil(length * examples.reader->documents * (double)rows->count);
    rows->fingerprint = rows->census.fingerprint;
    return OK;
}

void rows_close(Rows *rows) {
    packing_close(&rows->packing);
    free(rows->tokens);
    *rows = (Rows){0};
}

static void mark_document(Row row, int64_t start, int64_t end) {
    for (int64_t i = start; i < end; i++) {
        row.starts[i] = (int32_t)start;
        row.ends[i] = (int32_t)end;
    }
}

void row_pad(Row row, int64_t first, int64_t seq_len) {
    for (int64_t i = first; i < seq_len; i++) {
        row.inputs[i] = 0;
        row.targets[i] = NO_TARGET;
    }
    mark_document(row, first, seq_len);
}

/* A document's last token is not trained to foretell the next one's first, which it cannot see. */
static Status separate_documents(Rows *rows, int64_t first, Row row) {
    Dataset *dataset = rows->dataset;
    int64_t length = rows->settings.seq_len, document, start = 0;
    TRY(dataset_find_document(dataset, first, &document));
    while (start < length && document < dataset->documents) {
        Span spans[READ_DOCUMENTS];
        int64_t count = min64(READ_DOCUMENTS, dataset->documents - document);
        TRY(dataset_read_documents(dataset, document, count, spans));
        document += count;
        for (int64_t i = 0; i < count; i++) {
            int64_t end = spans[i].first + spans[i].count - first;
            if (end <= start)
                continue;
            mark_document(row, start, min64(end, length));
            if (end <= length)
                row.targets[end - 1] = NO_TARGET;
            start = end;
        }
    }
    mark_document(row, start, length);
    return OK;
}

static Status cut_row(Rows *rows, int64_t index, Row row) {
    int64_t length = rows->settings.seq_len, first = rows->part.first + index * length;
    TRY(dataset_read(rows->dataset, first, length + 1, rows->tokens));
    memcpy(row.inputs, rows->tokens, (size_t)length * sizeof *row.inputs);
    memcpy(row.targets, rows->tokens + 1, (size_t)length * sizeof *row.targets);
    rows->filled = length;
    return rows->settings.separate ? separate_documents(rows, first, row) : OK;
}

static Status pack_row(Rows *rows, int64_t index, Row row) {
    const Span *examples;
    int count;
    int64_t used = 0;
    TRY(packing_row(&rows->packing, index, &examples, &count));
    for (const Span *span = examples; span < examples + count; used += span++->count) {
        TRY(dataset_read_example(rows->dataset, span->first, span->count, row.inputs + used,
                                 row.targets + used));
        mark_document(row, used, used + span->count);
    }
    rows->filled = used;
    row_pad(row, used, rows->settings.seq_len);
    return OK;
}

Status rows_check(Rows *rows, Status reading, bool *read_again) {
    const ExampleReader *reader = rows->examples.reader;
    if (reader && reader->check)
        return reader->check(rows->examples.state, reading, read_again);
    bool disturbed = false;
    dataset_watch_take_turn(&rows->dataset->watch);
    TRY(dataset_check(rows->dataset, reading, &disturbed));
    if (disturbed)
        packing_forget(&rows->packing);
    *read_again |= disturbed;
    return OK;
}

Status rows_read(Rows *rows, int64_t index, Row row) {
    TRY((rows->dataset->masked ? pack_row : cut_row)(rows, index, row));
    if (!rows->settings.separate)
        mark_document(row, 0, rows->settings.seq_len);
    return OK;
}

Status rows_read_example(Rows *rows, ExampleDraw draw, Example *example) {
    const ExampleReader *reader = rows->examples.reader;
    int64_t seq_len = rows->settings.seq_len;
    memset(example->types, 0, (size_t)(reader->documents * seq_len) * sizeof *example->types);
    example->label = NO_TARGET;
    TRY(reader->read(rows->examples.state, draw, example));
    for (int i = 0; i < reader->documents; i++)
        assert(example->lengths[i] > 0 && example->lengths[i] <= seq_len);
    return OK;
}
