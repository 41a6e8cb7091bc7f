/* Packs a data set's examples whole into rows.
 *
 * The examples are taken in order, a window of about WINDOW_ROWS rows at a time, and each window is
 * packed on its own by first fit, longest first. Only where each window starts is kept; it is
 * packed again to read a row. Unpacked, a window is WINDOW_ROWS examples, and each is a row.
 * Checkpoints count rows, so all of this is part of their format.
 */
#pragma once

#include "data/formats/dataset.h"

typedef struct {
    int64_t first_document, first_row;
} Window;

typedef struct Placed Placed;

typedef struct {
    Dataset *dataset;
    int64_t seq_len;
    bool unpacked;
    Window *windows; /* and then the end */
    int64_t window_count;
    int64_t rows, examples;
    int64_t positions; /* that the examples fill */
    int64_t longest;   /* the most positions that one example has, before it is cut */
    int64_t cut;       /* examples longer than a row, which keep their start */
    int64_t *emptied;  /* [emptied_count], in order: of those, the ones left with no target */
    int64_t emptied_count;

    int64_t packed; /* the window that `spans` and `placed` hold */
    Span *spans, *chosen;
    Placed *placed;
} Packing;

/* Reads the length of each of these documents, and the targets of each that is cut up to its first.
 * One that has none within a row is left out. Close it even if this fails. */
Status packing_open(Dataset *dataset, Span documents, int64_t seq_len, bool unpacked,
                    Packing *packing);
void packing_close(Packing *packing);

/* The positions in the stream of a row's examples, in order. They last until the next call. */
Status packing_row(Packing *packing, int64_t row, const Span **examples, int *count);
/* Makes the next call read its window again. */
void packing_forget(Packing *packing);
