#include "data/formats/dataset.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/listing.h"
#include "data/formats/readers/flat.h"
#include "data/tokenizer/files.h"

/* Checkpoints hold the fingerprint, so these three are part of their format. */
enum { WINDOWS = 256, EXAMPLES = 256, WINDOW_TOKENS = 4096 };
enum { OPEN_FILES = 32, READ_TOKENS = 8192 };
#define MAX_TOKENS ((int64_t)1 << 52)

static Status open_file(Dataset *dataset, int index) {
    TokenFile *file = &dataset->files[index];
    if (token_file_is_open(file))
        return OK;
    int *slot = &dataset->recent[dataset->opened % OPEN_FILES];
    if (dataset->opened++ >= OPEN_FILES)
        token_file_rest(&dataset->files[*slot]);
    *slot = index;
    TRY(token_file_wake(dataset->selection.files.items[index], dataset->hints, file));
    if (file->caches && dataset->caching >= 0 && dataset->caching != index)
        token_file_close(&dataset->files[dataset->caching]);
    if (file->caches)
        dataset->caching = index;
    return OK;
}

static bool is_zeros(const void *data, size_t bytes) {
    return bytes > 0 && *(const char *)data == 0 &&
           memcmp(data, (const char *)data + 1, bytes - 1) == 0;
}

/* Where one of the evenly spaced windows over `total` tokens begins; -1 past the last. */
static int64_t window_start(int64_t total, int64_t index) {
    int64_t windows = min64(WINDOWS, divide_up(total, WINDOW_TOKENS));
    return index < windows ? index * (total - min64(WINDOW_TOKENS, total)) / max64(windows - 1, 1)
                           : -1;
}

/* A flat array is valid whatever it holds. Real data passes at its first window. */
static Status check_not_zeros(TokenFile *file) {
    int64_t ids[WINDOW_TOKENS], size = min64(WINDOW_TOKENS, file->count);
    if (file->format->read != flat_read || size < 2)
        return OK;
    for (int64_t i = 0, first; (first = window_start(file->count, i)) >= 0; i++) {
        TRY(flat_read(file, first, size, ids));
        if (!is_zeros(ids, (size_t)size * sizeof *ids))
            return OK;
    }
    return fail(ERROR_INPUT,
                "it is filled with NUL bytes, as a failed copy leaves a file; copy it again");
}

static Status check_file(TokenFile *file) {
    TRY(check_not_zeros(file));
    return file->format->check ? file->format->check(file) : OK;
}

static Status watch_file(Dataset *dataset, int index) {
    Names paths = {0};
    token_file_list_parts(&dataset->files[index], &paths);
    Status status = dataset_watch_add(&dataset->watch, index, &paths);
    names_free(&paths);
    return status;
}

static Status add_file(Dataset *dataset, int index) {
    TRY(open_file(dataset, index));
    TRY(watch_file(dataset, index));
    const TokenFile *file = &dataset->files[index];
    const char *path = dataset->selection.files.items[index];
    Extent start = dataset->starts[index];
    if (file->count > MAX_TOKENS - start.tokens || file->documents > MAX_TOKENS - start.documents)
        return fail(ERROR_INPUT, "%s claims %lld tokens; it is damaged", path,
                    (long long)file->count);
    if (!dataset->selection.reading.legacy)
        TRY(error_context(check_file(&dataset->files[index]), "%s", path));
    dataset->starts[index + 1] =
        (Extent){start.tokens + file->count, start.documents + file->documents};
    int64_t *most = &dataset->most_open_bytes[file->caches];
    *most = max64(*most, file->open_bytes);
    dataset->resting_bytes += file->state_bytes;
    dataset->apart |= file->masked || file->apart;
    if (index == 0) {
        dataset->format = file->format->name;
        dataset->masked = file->masked;
        dataset->shifted = file->shifted;
        dataset->paired = file->paired;
    }
    if (file->paired != dataset->paired)
        return fail(ERROR_INPUT, "only one of %s and %s holds pairs of preferences",
                    dataset->selection.files.items[0], path);
    if (file->paired && (!file->masked || file->shifted || file->documents % 2))
        return fail(ERROR_INPUT, "%s does not hold whole pairs with their masks; it is damaged",
                    path);
    if (file->masked != dataset->masked || file->shifted != dataset->shifted)
        return fail(ERROR_INPUT,
                    "%s and %s are masked differently; give each kind a --data of its own",
                    dataset->selection.files.items[0], path);
    if (!file->tokenizer[0])
        return OK;
    if (dataset->tokenizer[0] && strcmp(file->tokenizer, dataset->tokenizer) != 0)
        return fail(ERROR_INPUT,
                    "%s was made with the tokenizer %s, and the files before it with %s", path,
                    file->tokenizer, dataset->tokenizer);
    memcpy(dataset->tokenizer, file->tokenizer, sizeof dataset->tokenizer);
    dataset->tokenizer_file = index;
    return OK;
}

static Status measure_files(Dataset *dataset) {
    bool bounded = true;
    for (int i = 0; i < dataset->selection.files.count; i++) {
        TRY(add_file(dataset, i));
        bounded &= dataset->files[i].documents > 0 || dataset->files[i].count == 0;
    }
    dataset->tokens = dataset->starts[dataset->selection.files.count].tokens;
    dataset->documents = bounded ? dataset->starts[dataset->selection.files.count].documents : 0;
    return OK;
}

static void add_to_fingerprint(Dataset *dataset, const int32_t *ids, int64_t count) {
    dataset->fingerprint =
        XXH3_64bits_withSeed(ids, (size_t)count * sizeof *ids, dataset->fingerprint);
}

static Status fingerprint_stream(Dataset *dataset) {
    int32_t window[WINDOW_TOKENS] = {0};
    int64_t size = min64(WINDOW_TOKENS, dataset->tokens);
    dataset->fingerprint = (uint64_t)dataset->tokens;
    for (int64_t i = 0, first; (first = window_start(dataset->tokens, i)) >= 0; i++) {
        TRY(dataset_read(dataset, first, size, window));
        add_to_fingerprint(dataset, window, size);
        if (dataset->zeros_at < 0 && is_zeros(window, (size_t)size * sizeof *window))
            dataset->zeros_at = first;
    }
    return OK;
}

static Status fingerprint_examples(Dataset *dataset) {
    int32_t window[WINDOW_TOKENS], targets[WINDOW_TOKENS];
    int64_t examples = min64(EXAMPLES, dataset->documents);
    dataset->fingerprint = ~(uint64_t)dataset->documents;
    for (int64_t i = 0; i < examples; i++) {
        Span span = {0};
        TRY(dataset_read_documents(dataset, i * (dataset->documents - 1) / max64(examples - 1, 1),
                                   1, &span));
        int64_t size = min64(WINDOW_TOKENS, dataset_positions(dataset, span));
        TRY(dataset_read_example(dataset, span.first, size, window, targets));
        add_to_fingerprint(dataset, window, size);
        add_to_fingerprint(dataset, targets, size);
    }
    return OK;
}

Status dataset_open(const char *name, TokenHints hints, Reading reading, Dataset *dataset) {
    *dataset = (Dataset){.name = memory_format("%s", name),
                         .hints = hints,
                         .selection.reading = reading,
                         .zeros_at = -1,
                         .recent = NEW(int, OPEN_FILES),
                         .caching = -1};
    const char *outer = memory_note_reading(name);
    Status status = listing_find(name, &dataset->selection);
    dataset->starts = NEW(Extent, dataset->selection.files.count + 1);
    dataset->files = NEW(TokenFile, dataset->selection.files.count);
    dataset_watch_open(dataset->selection.files.count, &dataset->watch);
    if (status == OK)
        status = measure_files(dataset);
    dataset_rest(dataset); /* what an open file remembers is from before it was watched */
    if (status == OK)
        status = dataset_check(
            dataset, dataset->masked ? fingerprint_examples(dataset) : fingerprint_stream(dataset),
            NULL);
    memory_note_reading(outer);
    dataset_rest(dataset);
    if (status != OK)
        dataset_close(dataset);
    return status;
}

void dataset_rest(Dataset *dataset) {
    for (int64_t i = 0; i < min64(dataset->opened, OPEN_FILES); i++)
        token_file_rest(&dataset->files[dataset->recent[i]]);
    dataset->opened = 0;
}

int64_t dataset_open_bytes(const Dataset *dataset) {
    return min64(dataset->selection.files.count, OPEN_FILES) * dataset->most_open_bytes[false] +
           dataset->most_open_bytes[true] + dataset->resting_bytes;
}

Status dataset_check(Dataset *dataset, Status reading, bool *read_again) {
    bool disturbed = false;
    TRY(dataset_watch_check(&dataset->watch, read_again ? &disturbed : NULL));
    if (!disturbed)
        return reading;
    dataset_rest(dataset);
    *read_again = true;
    return OK;
}

void dataset_close(Dataset *dataset) {
    for (int i = 0; dataset->files && i < dataset->selection.files.count; i++)
        token_file_close(&dataset->files[i]);
    dataset_watch_close(&dataset->watch);
    selection_free(&dataset->selection);
    free(dataset->name);
    free(dataset->starts);
    free(dataset->files);
    free(dataset->recent);
    *dataset = (Dataset){0};
}

Path dataset_tokenizer_folder(const Dataset *dataset) {
    return path_join(path_parent(dataset->selection.files.items[dataset->tokenizer_file]).text,
                     TOKENIZER_FOLDER);
}

/* Opens the first file that ends past `place`; one of its two counts is INT64_MAX. */
static Status reach(Dataset *dataset, Extent place, int *index) {
    int low = 0, high = dataset->selection.files.count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        Extent end = dataset->starts[middle + 1];
        if (end.tokens > place.tokens || end.documents > place.documents)
            high = middle;
        else
            low = middle + 1;
    }
    *index = low;
    dataset_watch_note_read(&dataset->watch, low);
    TRY(open_file(dataset, low));
    const TokenFile *file = &dataset->files[low];
    const Extent *start = &dataset->starts[low];
    if (file->count != start[1].tokens - start->tokens ||
        file->documents != start[1].documents - start->documents || file->masked != dataset->masked)
        return fail(ERROR_INPUT, "%s changed while it was in use",
                    dataset->selection.files.items[low]);
    return OK;
}

/* Copies the ids of a span of a file, each of which is `least` or more and in the vocabulary. */
static Status narrow_ids(const TokenFile *file, const char *path, Span span, const int64_t *ids,
                         int64_t least, int32_t *to) {
    int64_t vocabulary = file->hints.vocabulary;
    for (int64_t i = 0; i < span.count; i++) {
        if ((uint64_t)ids[i] - (uint64_t)least >= (uint64_t)(vocabulary - least))
            return fail(
                ERROR_INPUT,
                "%s: the token at offset %lld is %lld, outside the model's vocabulary of %lld; "
                "%suse the model that goes with the data's tokenizer",
                path, (long long)(span.first + i), (long long)ids[i], (long long)vocabulary,
                file->format == &bare_format ? "check --token-type, or " : "");
        to[i] = (int32_t)ids[i];
    }
    return OK;
}

/* `targets` is NULL where none are wanted. */
static Status read_ids(Dataset *dataset, int64_t first, int64_t count, int32_t *tokens,
                       int32_t *targets) {
    int64_t ids[READ_TOKENS + 1], labels[READ_TOKENS];
    for (int64_t done = 0; done < count;) {
        int index;
        TRY(reach(dataset, (Extent){first + done, INT64_MAX}, &index));
        TokenFile *file = &dataset->files[index];
        const char *path = dataset->selection.files.items[index];
        int64_t offset = first + done - dataset->starts[index].tokens;
        int64_t taken = min64(READ_TOKENS, min64(count - done, file->count - offset));
        TRY(targets ? file->format->read_example(file, offset, taken, ids, labels)
                    : file->format->read(file, offset, taken, ids));
        TRY(narrow_ids(file, path, (Span){offset, taken}, ids, 0, tokens + done));
        if (targets)
            TRY(narrow_ids(file, path, (Span){offset + !file->shifted, taken}, labels, NO_TARGET,
                           targets + done));
        done += taken;
    }
    return OK;
}

Status dataset_read(Dataset *dataset, int64_t first, int64_t count, int32_t *tokens) {
    return read_ids(dataset, first, count, tokens, NULL);
}

Status dataset_read_example(Dataset *dataset, int64_t first, int64_t count, int32_t *tokens,
                            int32_t *targets) {
    return read_ids(dataset, first, count, tokens, targets);
}

Status dataset_read_documents(Dataset *dataset, int64_t first, int64_t count, Span *spans) {
    for (int64_t end = first + count; first < end;) {
        int index;
        TRY(reach(dataset, (Extent){INT64_MAX, first}, &index));
        TokenFile *file = &dataset->files[index];
        Extent start = dataset->starts[index];
        int64_t offset = first - start.documents;
        int64_t taken = min64(READ_TOKENS, min64(end - first, file->documents - offset));
        TRY(file->format->read_documents(file, offset, taken, spans));
        for (int64_t i = 0; i < taken; i++, spans++) {
            if (spans->first < 0 || spans->count < 0 || spans->count > file->count - spans->first)
                return fail(
                    ERROR_INPUT,
                    "%s: document %lld does not lie within its %lld tokens; its index is damaged",
                    dataset->selection.files.items[index], (long long)(offset + i),
                    (long long)file->count);
            spans->first += start.tokens;
        }
        first += taken;
    }
    return OK;
}

Status dataset_find_document(Dataset *dataset, int64_t token, int64_t *document) {
    int index;
    TRY(reach(dataset, (Extent){token, INT64_MAX}, &index));
    int64_t low = dataset->starts[index].documents, high = dataset->starts[index + 1].documents - 1;
    while (low < high) {
        Span span = {0};
        int64_t middle = (low + high) / 2;
        TRY(dataset_read_documents(dataset, middle, 1, &span));
        if (span.first + span.count > token)
            high = middle;
        else
            low = middle + 1;
    }
    *document = low;
    return OK;
}
