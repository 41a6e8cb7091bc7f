/* A part of a data set as numbered rows of seq_len inputs and targets, whatever the seed and the
 * layout. Row i of a stream is its tokens i·S to i·S + S; masked examples are packed. With
 * a source of examples, those are numbered instead, and rows_read_example() reads them. */
#pragma once

#include "data/examples/source.h"
#include "data/sampling/packing.h"

typedef struct {
    int64_t seq_len;
    double from, to; /* the part, as shares of a stream's tokens or of the examples */
    bool separate;   /* a token sees only its own document */
    bool unpacked;   /* an example has a row to itself; nothing to a stream */
} RowSettings;

typedef struct {
    Dataset *dataset;
    RowSettings settings;
    Span part; /* tokens, or examples */
    int64_t count;
    uint64_t fingerprint; /* of the data set and the part */
    int64_t filled;       /* the positions of the last row read that are not padding */
    Packing packing;
    ExampleSource examples; /* which it does not own; or zeros */
    ExampleCensus census;
    int32_t *tokens; /* [seq_len + 1], of a stream */
} Rows;

/* Each is [seq_len]. A token's document is the row's positions from its start up to its end;
 * without `separate` that is the whole row. */
typedef struct {
    int32_t *inputs, *targets, *starts, *ends;
} Row;

/* Refuses `unpacked` unless one of the data sets is of examples. */
Status rows_check_packing(const Dataset *datasets, int count, bool unpacked);

/* Refuses a part that is too small for a row. Close them even if this fails. */
Status rows_open(Dataset *dataset, const RowSettings *settings, Rows *rows);
Status rows_open_examples(Dataset *dataset, ExampleSource examples, const RowSettings *settings,
                          Rows *rows);
void rows_close(Rows *rows);

Status rows_read(Rows *rows, int64_t index, Row row);
Status rows_read_example(Rows *rows, ExampleDraw draw, Example *example);
/* As dataset_check(), which must pass before rows are used. Each call also looks at one file in
 * turn that need not have been read. */
Status rows_check(Rows *rows, Status reading, bool *read_again);

/* Fills a row from `first` on with a document that has no targets. */
void row_pad(Row row, int64_t first, int64_t seq_len);
