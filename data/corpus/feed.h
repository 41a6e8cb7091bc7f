/* Where readers put what they find. It gathers entries into batches, and drops those that an
 * earlier launch has written.
 *
 * A reader that is given a failure returns it. Once the output has failed, every call here gives
 * that failure again. */
#pragma once

#include "data/corpus/batches/pool.h"
#include "data/corpus/json/columns.h"
#include "data/selection/selection.h"

typedef struct {
    Pool *pool;
    Position position; /* of the next entry */
    Position resume;   /* of the first that is wanted */
    Source source;
    Selection *selection; /* chooses among archives' members */
    const Columns *columns;
    bool tables_as_text;    /* as a PrepareSettings' */
    const char *pipe_flags; /* for the command in a remedy */
} Feed;

/* `line` and `place` are a RowSpan's. */
Status feed_row(Feed *feed, const char *text, int64_t bytes, int64_t line, int64_t place);
/* Submits the rows so far. Call it before changing `source`. */
Status feed_flush(Feed *feed);

/* A batch for the next piece of a text file; fill it and then call the second. */
Batch *feed_begin_piece(Feed *feed);
Status feed_end_piece(Feed *feed);

/* Passes on `status` with this thread's message, in its place among the entries. Gives OK if the
 * status is OK or the failure has been skipped. */
Status feed_bad_row(Feed *feed, Status status);
Status feed_bad_file(Feed *feed, Status status);
/* For a failure that must not be skipped. */
Status feed_stop(Feed *feed, Status status);
