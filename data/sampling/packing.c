#include "data/sampling/packing.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/sort.h"

enum { WINDOW_ROWS = 64, WINDOW_EXAMPLES = 1 << 14 };
/* First fit leaves at most one row half empty, and a window's last example may overshoot it. */
enum { MAX_ROWS = 2 * WINDOW_ROWS + 4, NO_ROW = -1 };

/* Of a window's examples. */
struct Placed {
    int32_t spare[WINDOW_EXAMPLES]; /* what each leaves of an empty row */
    int32_t order[WINDOW_EXAMPLES]; /* longest first */
    int32_t rows[WINDOW_EXAMPLES];  /* within the window */
};

static int32_t length_of(const Packing *packing, Span example) {
    return (int32_t)min64(dataset_positions(packing->dataset, example), packing->seq_len);
}

/* The first target is usually near the start, so the pieces begin small. */
static Status find_target(const Packing *packing, Span example, bool *found) {
    enum { FIRST_PIECE = 256, LAST_PIECE = 4096 };
    int32_t tokens[LAST_PIECE], targets[LAST_PIECE];
    *found = false;
    for (int64_t done = 0, piece = FIRST_PIECE; done < packing->seq_len && !*found;
         done += piece, piece = LAST_PIECE) {
        int64_t count = min64(piece, packing->seq_len - done);
        TRY(dataset_read_example(packing->dataset, example.first + done, count, tokens, targets));
        for (int64_t i = 0; i < count; i++)
            *found |= targets[i] != NO_TARGET;
    }
    return OK;
}

/* Counts the examples that are cut, and empties those that have no target left. */
static Status measure(Packing *packing, int64_t first, int64_t count, Span *spans) {
    for (int64_t i = 0; i < count; i++) {
        int64_t whole = dataset_positions(packing->dataset, spans[i]);
        bool has_target = true;
        packing->longest = max64(packing->longest, whole);
        packing->cut += whole > packing->seq_len;
        if (whole > packing->seq_len && !packing->dataset->selection.reading.legacy)
            TRY(find_target(packing, spans[i], &has_target));
        if (!has_target) {
            APPEND(packing->emptied, packing->emptied_count) = first + i;
            spans[i].count = 0;
        }
    }
    return OK;
}

static void empty_again(const Packing *packing, int64_t first, int64_t count, Span *spans) {
    int64_t low = 0, high = packing->emptied_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (packing->emptied[middle] < first)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < packing->emptied_count && packing->emptied[low] < first + count; low++)
        spans[packing->emptied[low] - first].count = 0;
}

static int place_apart(const Packing *packing, const Span *spans, int count) {
    int rows = 0;
    for (int i = 0; i < count; i++)
        packing->placed->rows[i] = length_of(packing, spans[i]) > 0 ? rows++ : NO_ROW;
    return rows;
}

/* Gives each example its row, and returns how many there are. Rows are numbered in the order of
 * their first examples, so that examples that each fill a row keep theirs. */
static int pack(const Packing *packing, const Span *spans, int count) {
    if (packing->unpacked)
        return place_apart(packing, spans, count);
    int32_t *spare = packing->placed->spare, *order = packing->placed->order;
    int32_t *row_of = packing->placed->rows, seq_len = (int32_t)packing->seq_len;
    for (int i = 0; i < count; i++)
        spare[i] = seq_len - length_of(packing, spans[i]);
    sort_places(spare, count, order, row_of); /* as scratch, until it is filled below */
    int32_t used[MAX_ROWS] = {0}, numbers[MAX_ROWS] = {0};
    for (const int32_t *example = order; example < order + count; example++) {
        int row = 0;
        while (used[row] > spare[*example])
            row++;
        used[row] += seq_len - spare[*example];
        row_of[*example] = spare[*example] < seq_len ? row : NO_ROW;
    }
    int rows = 0;
    for (int32_t *row = row_of; row < row_of + count; row++) {
        if (*row == NO_ROW)
            continue;
        if (numbers[*row] == 0)
            numbers[*row] = ++rows;
        *row = numbers[*row] - 1;
    }
    return rows;
}

/* Adds the window that the first of `held` spans begin, and returns how many of them it took. */
static int add_window(Packing *packing, const Span *spans, int held, int64_t first_document) {
    int count = 0;
    int64_t positions = 0;
    int most = packing->unpacked ? (int)min64(held, WINDOW_ROWS) : held;
    for (; count < most && positions < WINDOW_ROWS * packing->seq_len; count++) {
        int64_t whole = dataset_positions(packing->dataset, spans[count]);
        positions += min64(whole, packing->seq_len);
        packing->examples += whole > 0;
    }
    APPEND(packing->windows, packing->window_count) = (Window){first_document, packing->rows};
    packing->rows += pack(packing, spans, count);
    packing->positions += positions;
    return count;
}

Status packing_open(Dataset *dataset, Span documents, int64_t seq_len, bool unpacked,
                    Packing *packing) {
    *packing = (Packing){.dataset = dataset,
                         .seq_len = seq_len,
                         .unpacked = unpacked,
                         .packed = -1,
                         .spans = NEW(Span, 2 * WINDOW_EXAMPLES),
                         .chosen = NEW(Span, WINDOW_EXAMPLES),
                         .placed = NEW(Placed, 1)};
    Span *next = packing->spans;
    int64_t end = documents.first + documents.count, held = 0;
    for (int64_t first = documents.first; first < end;) {
        if (held < min64(WINDOW_EXAMPLES, end - first)) {
            int64_t more = min64(WINDOW_EXAMPLES, end - first - held);
            next = memmove(packing->spans, next, (size_t)held * sizeof *next);
            TRY(dataset_read_documents(dataset, first + held, more, next + held));
            TRY(measure(packing, first + held, more, next + held));
            held += more;
        }
        int taken = add_window(packing, next, (int)min64(held, WINDOW_EXAMPLES), first);
        next += taken, first += taken, held -= taken;
    }
    APPEND(packing->windows, packing->window_count) = (Window){end, packing->rows};
    return OK;
}

void packing_close(Packing *packing) {
    free(packing->windows);
    free(packing->emptied);
    free(packing->spans);
    free(packing->chosen);
    free(packing->placed);
    *packing = (Packing){0};
}

static int64_t window_of(const Packing *packing, int64_t row) {
    int64_t low = 0, high = packing->window_count - 2;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (packing->windows[middle + 1].first_row > row)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static Status pack_again(Packing *packing, int64_t index) {
    const Window *window = &packing->windows[index];
    int64_t count = window[1].first_document - window->first_document, positions = 0;
    packing->packed = -1;
    TRY(dataset_read_documents(packing->dataset, window->first_document, count, packing->spans));
    empty_again(packing, window->first_document, count, packing->spans);
    for (int64_t i = 0; i < count; i++)
        positions += length_of(packing, packing->spans[i]);
    if (positions > (WINDOW_ROWS + 1) * packing->seq_len ||
        pack(packing, packing->spans, (int)count) != window[1].first_row - window->first_row)
        return fail(ERROR_INPUT, "%s changed while it was in use", packing->dataset->name);
    packing->packed = index;
    return OK;
}

Status packing_row(Packing *packing, int64_t row, const Span **examples, int *count) {
    int64_t index = window_of(packing, row);
    const Window *window = &packing->windows[index];
    if (index != packing->packed)
        TRY(pack_again(packing, index));
    *examples = packing->chosen;
    *count = 0;
    for (int64_t i = 0; i < window[1].first_document - window->first_document; i++)
        if (packing->placed->rows[i] == row - window->first_row)
            packing->chosen[(*count)++] =
                (Span){packing->spans[i].first, length_of(packing, packing->spans[i])};
    return OK;
}

void packing_forget(Packing *packing) {
    packing->packed = -1;
}
