/* datatrove's .ds: bare tokens. NAME.ds.index has the uint64 end of each document, and the first
 * line of NAME.ds.metadata is "tokenizer|width". */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/readers/flat.h"

static Path side_path(const char *path, const char *suffix) {
    return path_format("%s%s", path, suffix);
}

static bool recognises(const char *path, const unsigned char *start) {
    (void)start;
    return path_exists(side_path(path, ".index").text);
}

/* Files from before the width was recorded are 16-bit. */
static Status read_width(TokenFile *file) {
    Path path = side_path(file->file.path, ".metadata");
    file->type.width = file->hints.width ? file->hints.width : 2;
    if (!path_exists(path.text))
        return OK;
    char *text;
    int64_t bytes;
    TRY(file_load(path.text, MIB, &text, &bytes));
    text[strcspn(text, "\r\n")] = '\0';
    const char *bar = strrchr(text, '|');
    long width = bar ? strtol(bar + 1, NULL, 10) : file->type.width;
    free(text);
    if (width != 2 && width != 4)
        return fail(ERROR_INPUT, "%s gives a token %ld bytes, not 2 or 4", path.text, width);
    file->type.width = (int)width;
    return OK;
}

/* NAME.ds.loss has a byte for each token. It is all ones unless the user has masked something. */
static Status check_loss(TokenFile *file) {
    char start[1 << 16];
    File loss;
    Path path = side_path(file->file.path, ".loss");
    if (!path_exists(path.text))
        return OK;
    TRY(file_open(path.text, &loss));
    int64_t bytes = min64(loss.bytes, sizeof start);
    Status status = file_read(&loss, 0, start, bytes);
    file_close(&loss);
    if (status == OK && memchr(start, 0, (size_t)bytes))
        return fail(ERROR_INPUT,
                    "its .loss file masks tokens, and is not read; give prepare rows of "
                    "input_ids and loss_mask, or remove that file to train on all tokens");
    return status;
}

static Status open_datatrove(TokenFile *file) {
    File *index = file->state = NEW(File, 1);
    TRY(read_width(file));
    TRY(file_open(side_path(file->file.path, ".index").text, index));
    int64_t end = 0;
    file->documents = index->bytes / 8;
    if (file->documents > 0)
        TRY(file_read(index, index->bytes - 8, &end, sizeof end));
    if (index->bytes % 8 != 0 || end < 0)
        return fail(ERROR_INPUT, "%s is damaged", index->path);
    return flat_measure(file, end);
}

static Status read_documents(TokenFile *file, int64_t first, int64_t count, Span *spans) {
    int64_t *offsets = NEW(int64_t, count + 1), skipped = first == 0;
    Status status = file_read(file->state, 8 * (first - 1 + skipped), offsets + skipped,
                              8 * (count + 1 - skipped));
    spans_between(offsets, count, spans);
    free(offsets);
    return status;
}

static void list_sides(const TokenFile *file, Names *paths) {
    for (const char *const *suffix = file->format->side_suffixes; *suffix; suffix++)
        if (path_exists(side_path(file->file.path, *suffix).text))
            names_add(paths, side_path(file->file.path, *suffix).text);
}

static void close_datatrove(TokenFile *file) {
    file_close(file->state);
}

const TokenFormat datatrove_format = {.name = "datatrove",
                                      .suffixes = {".ds"},
                                      .side_suffixes = {".index", ".metadata", ".loss"},
                                      .recognises = recognises,
                                      .open = open_datatrove,
                                      .read = flat_read,
                                      .read_documents = read_documents,
                                      .list_sides = list_sides,
                                      .close = close_datatrove,
                                      .check = check_loss};
