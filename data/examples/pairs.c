#include "data/examples/pairs.h"

#include <math.h>
#include <stdlib.h>

#include "base/buffers.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/random.h"
#include "data/formats/readers/hdf5_array.h"

enum { SIDES = 2, READ_PAIRS = 2048, PIECE = 2048, NAMED_PAIRS = 5 };

typedef struct {
    Dataset *dataset;
    int64_t seq_len, first;
    int64_t *left_out; /* [left_out_count], in order */
    int64_t left_out_count;
    int64_t shortened; /* of the pairs that are kept */
    Names reasons;     /* for the first few that are not */
} Pairs;

static void forget_cut(Pairs *pairs) {
    free(pairs->left_out);
    names_free(&pairs->reasons);
    *pairs = (Pairs){.dataset = pairs->dataset};
}

static int64_t length_of(const Pairs *pairs, Span side, int64_t seq_len) {
    return min64(dataset_positions(pairs->dataset, side), seq_len);
}

/* Whether their first `seq_len` positions differ. Where neither has a target, they do not. */
static Status compare_sides(const Pairs *pairs, const Span *sides, int64_t seq_len, bool *differ) {
    int64_t length = length_of(pairs, sides[0], seq_len);
    bool unequal = length != length_of(pairs, sides[1], seq_len), scored = unequal;
    for (int64_t done = 0; done < length && !(unequal && scored); done += PIECE) {
        int32_t ids[SIDES][PIECE], targets[SIDES][PIECE];
        int64_t count = min64(PIECE, length - done);
        for (int side = 0; side < SIDES; side++)
            TRY(dataset_read_example(pairs->dataset, sides[side].first + done, count, ids[side],
                                     targets[side]));
        for (int64_t i = 0; i < count; i++) {
            unequal |= ids[0][i] != ids[1][i] || targets[0][i] != targets[1][i];
            scored |= targets[0][i] != NO_TARGET || targets[1][i] != NO_TARGET;
        }
    }
    *differ = unequal && scored;
    return OK;
}

/* Adds that line of the array, which is text. */
static Status read_line(const Hdf5Array *array, int64_t line, Text *text) {
    int64_t bytes[PIECE];
    for (int64_t done = 0; done < array->columns && line >= 0; done += PIECE) {
        int64_t count = min64(PIECE, array->columns - done);
        TRY(hdf5_array_read(array, 0, done, count, bytes));
        for (int64_t i = 0; i < count; i++)
            if (bytes[i] == '\n')
                line--;
            else if (line == 0)
                text_add(text, &(char){(char)bytes[i]}, 1);
    }
    return OK;
}

/* The row that a pair was made from, as in "pairs.jsonl: line 7". */
static Status find_origin(const Dataset *dataset, int64_t pair, Path *origin) {
    int index = 0;
    while (dataset->starts[index + 1].documents <= pair * SIDES)
        index++;
    const char *path = dataset->selection.files.items[index];
    Status status;
    hid_t file = 0;
    Hdf5Array array = {0};
    Text text = {0};
    TRY_OR_DONE(hdf5_open(path, &file));
    TRY_OR_DONE(hdf5_array_open(file, (const char *const[]){ORIGINS_DATASET, NULL}, &array));
    TRY_OR_DONE(read_line(&array, pair - dataset->starts[index].documents / SIDES, &text));
    *origin = path_format("%.*s", (int)text.bytes, text.bytes ? text.data : "");
done:
    free(text.data);
    hdf5_array_close(&array);
    hdf5_release(file);
    return error_context(status, "%s", path);
}

static Status leave_out(Pairs *pairs, int64_t pair, const Span *sides) {
    APPEND(pairs->left_out, pairs->left_out_count) = pair;
    if (pairs->reasons.count == NAMED_PAIRS)
        return OK;
    Path origin;
    bool differ_whole;
    TRY(find_origin(pairs->dataset, pair, &origin));
    TRY(compare_sides(pairs, sides, INT64_MAX, &differ_whole));
    Path cause = path_format(" after truncation to --seq-len %lld, and the longer needs %lld",
                             (long long)pairs->seq_len,
                             (long long)max64(length_of(pairs, sides[0], INT64_MAX),
                                              length_of(pairs, sides[1], INT64_MAX)));
    names_add(&pairs->reasons, path_format("%s: the chosen and rejected answers are the same%s",
                                           origin.text, differ_whole ? cause.text : "")
                                   .text);
    return OK;
}

/* Until the cut ends, the census has the sum of the lengths for their mean. */
static Status measure_pair(Pairs *pairs, int64_t pair, const Span *sides, ExampleCensus *census) {
    int64_t chosen = length_of(pairs, sides[0], INT64_MAX),
            rejected = length_of(pairs, sides[1], INT64_MAX);
    if (chosen == 0 || rejected == 0)
        return fail(ERROR_INPUT, "%s: pair %lld has a side of under two tokens; it is damaged",
                    pairs->dataset->name, (long long)pair + 1);
    bool differ;
    census->longest = max64(census->longest, max64(chosen, rejected));
    TRY(compare_sides(pairs, sides, pairs->seq_len, &differ));
    if (!differ)
        return leave_out(pairs, pair, sides);
    census->count++;
    census->mean_length +=
        (double)(min64(chosen, pairs->seq_len) + min64(rejected, pairs->seq_len));
    pairs->shortened += max64(chosen, rejected) > pairs->seq_len;
    return OK;
}

static Status measure(Pairs *pairs, int64_t end, ExampleCensus *census) {
    Span sides[READ_PAIRS * SIDES];
    for (int64_t first = pairs->first; first < end; first += READ_PAIRS) {
        int64_t count = min64(READ_PAIRS, end - first);
        TRY(dataset_read_documents(pairs->dataset, first * SIDES, count * SIDES, sides));
        for (int64_t i = 0; i < count; i++)
            TRY(measure_pair(pairs, first + i, sides + i * SIDES, census));
    }
    return OK;
}

static Status cut_pairs(void *state, const ExampleCut *cut, ExampleCensus *census) {
    Pairs *pairs = state;
    Dataset *dataset = pairs->dataset;
    int64_t total = dataset->documents / SIDES, end = llround(cut->to * (double)total);
    forget_cut(pairs);
    pairs->seq_len = cut->seq_len;
    pairs->first = llround(cut->from * (double)total);
    *census = (ExampleCensus){
        .fingerprint =
            random_bits(random_bits(dataset->fingerprint, (uint64_t)pairs->first), (uint64_t)end)};
    TRY(dataset_check(dataset, measure(pairs, end, census), NULL));
    const char *part = end - pairs->first == total ? "" : "this part of ";
    if (census->count == 0 && pairs->reasons.count > 0)
        return fail(ERROR_INPUT, "no pair of %s%s has anything to learn from, beginning with %s",
                    part, dataset->name, pairs->reasons.items[0]);
    if (census->count == 0)
        return fail(ERROR_INPUT, "%s%s has no pair", part, dataset->name);
    census->mean_length /= (double)(census->count * SIDES);
    return OK;
}

/* Before the i-th pair that is left out lie left_out[i] − first − i that are kept. */
static int64_t locate(const Pairs *pairs, int64_t index) {
    int64_t low = 0, high = pairs->left_out_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (pairs->left_out[middle] - pairs->first - middle <= index)
            low = middle + 1;
        else
            high = middle;
    }
    return pairs->first + index + low;
}

static Status read_pair(void *state, ExampleDraw draw, Example *example) {
    const Pairs *pairs = state;
    Span sides[SIDES];
    TRY(dataset_read_documents(pairs->dataset, locate(pairs, draw.index) * SIDES, SIDES, sides));
    for (int64_t side = 0, used = 0; side < SIDES; side++) {
        int64_t length = length_of(pairs, sides[side], pairs->seq_len);
        if (length == 0)
            return fail(ERROR_INPUT, "%s changed while it was in use", pairs->dataset->name);
        TRY(dataset_read_example(pairs->dataset, sides[side].first, length, example->ids + used,
                                 example->targets + used));
        example->lengths[side] = (int32_t)length;
        used += length;
    }
    return OK;
}

static void close_pairs(void *state) {
    forget_cut(state);
    free(state);
}

static void log_cut(const void *state, const char *label) {
    const Pairs *pairs = state;
    if (pairs->shortened > 0)
        log_warning(
            "%s: %lld of those pairs have a side longer than --seq-len, which loses its end", label,
            (long long)pairs->shortened);
    for (int i = 0; i < pairs->reasons.count; i++)
        log_warning("%s: %s; the pair is left out", label, pairs->reasons.items[i]);
    if (pairs->left_out_count > pairs->reasons.count)
        log_warning("%s: in all, %lld pairs are left out because their answers are the same", label,
                    (long long)pairs->left_out_count);
}

static const ExampleReader reader = {
    .documents = SIDES, .cut = cut_pairs, .read = read_pair, .close = close_pairs, .log = log_cut};

ExampleSource pairs_open(Dataset *dataset) {
    Pairs *pairs = NEW(Pairs, 1);
    pairs->dataset = dataset;
    return (ExampleSource){&reader, pairs};
}
