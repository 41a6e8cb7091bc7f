#include "data/corpus/feed.h"

#include <stdlib.h>

#include "data/corpus/json/json_row.h"

static bool is_wanted(const Feed *feed) {
    return feed->position.file > feed->resume.file || feed->position.entry >= feed->resume.entry;
}

static Batch *begin(Feed *feed, BatchKind kind) {
    Batch *batch = pool_batch(feed->pool);
    batch->kind = kind;
    batch->position = feed->position;
    batch->source = feed->source;
    return batch;
}

Status feed_flush(Feed *feed) {
    static const char padding[ROW_PADDING];
    Batch *batch = pool_batch(feed->pool);
    if (batch->row_count == 0)
        return OK;
    text_add(&batch->text, padding, sizeof padding);
    return pool_submit(feed->pool);
}

Status feed_row(Feed *feed, const char *text, int64_t bytes, int64_t line, int64_t place) {
    Batch *batch = pool_batch(feed->pool);
    if (is_wanted(feed)) {
        if (batch->row_count == 0)
            begin(feed, BATCH_OF_ROWS);
        batch->rows[batch->row_count++] =
            (RowSpan){.start = batch->text.bytes, .bytes = bytes, .line = line, .place = place};
        text_add(&batch->text, text, bytes);
    }
    feed->position.entry++;
    bool full = batch->text.bytes >= BATCH_BYTES || batch->row_count == BATCH_ROWS;
    return full ? feed_flush(feed) : OK;
}

Batch *feed_begin_piece(Feed *feed) {
    return begin(feed, BATCH_OF_TEXT);
}

Status feed_end_piece(Feed *feed) {
    Batch *batch = pool_batch(feed->pool);
    bool wanted = is_wanted(feed);
    feed->position.entry += batch->last;
    if (wanted)
        return pool_submit(feed->pool);
    batch->text.bytes = 0;
    return OK;
}

static Status pass_on(Feed *feed, BatchKind kind, Status status, bool fatal) {
    if (status == OK)
        return OK;
    Fault fault = fault_of(status, fatal);
    status = feed_flush(feed);
    if (status == OK && (fatal || is_wanted(feed))) {
        begin(feed, kind)->fault = fault;
        status = pool_submit(feed->pool);
    } else {
        free(fault.message);
    }
    feed->position.entry++;
    return status == OK ? pool_drain(feed->pool) : status;
}

Status feed_bad_row(Feed *feed, Status status) {
    return pass_on(feed, BATCH_OF_BAD_ROW, status, false);
}

Status feed_bad_file(Feed *feed, Status status) {
    return pass_on(feed, BATCH_OF_BAD_FILE, status, status != ERROR_INPUT);
}

Status feed_stop(Feed *feed, Status status) {
    return pass_on(feed, BATCH_OF_BAD_FILE, status, true);
}
