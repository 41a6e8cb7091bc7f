#include "data/formats/readers/megatron.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/readers/flat.h"

typedef struct __attribute__((packed)) {
    char magic[9];
    uint64_t version;
    uint8_t type;
    int64_t sequences, boundaries;
} Header;

typedef struct {
    File file;
    int64_t sequences;
} Index;

static const char MAGIC[9] = "MMIDIDX";
static const IntegerType types[] = {[1] = {.width = 1},
                                    [2] = {.width = 1, .is_signed = true},
                                    [3] = {.width = 2, .is_signed = true},
                                    [4] = {.width = 4, .is_signed = true},
                                    [5] = {.width = 8, .is_signed = true},
                                    [8] = {.width = 2}};

static Path with_suffix(const char *path, const char *suffix) {
    return path_format("%.*s%s", (int)strlen(path) - 4, path, suffix);
}

Path megatron_tokens_path(const char *name) {
    if (path_has_suffix(name, ".idx"))
        return with_suffix(name, ".bin");
    bool is_prefix = !path_exists(name) && path_exists(path_format("%s.idx", name).text);
    return path_format("%s%s", name, is_prefix ? ".bin" : "");
}

static bool recognises(const char *path, const unsigned char *start) {
    (void)start;
    return path_has_suffix(path, ".bin") && path_exists(with_suffix(path, ".idx").text);
}

static int64_t offsets_start(const Index *index) {
    return (int64_t)sizeof(Header) + 4 * index->sequences;
}

static Status read_header(TokenFile *file, Index *index) {
    Header header;
    TRY(file_read(&index->file, 0, &header, sizeof header));
    if (memcmp(header.magic, MAGIC, sizeof MAGIC) != 0 || header.version != 1)
        return fail(ERROR_INPUT, "%s is not a Megatron index of version 1", index->file.path);
    if (header.type >= COUNT_OF(types) || types[header.type].width == 0)
        return fail(ERROR_INPUT, "%s gives type %d, and tokens must be integers", index->file.path,
                    header.type);
    int64_t room = index->file.bytes - (int64_t)sizeof header;
    if (header.sequences < 0 || header.sequences > room / 12 || header.boundaries < 1 ||
        header.boundaries > (room - 12 * header.sequences) / 8)
        return fail(ERROR_INPUT, "%s is cut short or damaged", index->file.path);
    file->type = types[header.type];
    file->documents = header.boundaries - 1;
    index->sequences = header.sequences;
    return OK;
}

static Status open_pair(TokenFile *file) {
    Index *index = file->state = NEW(Index, 1);
    TRY(file_open(with_suffix(file->file.path, ".idx").text, &index->file));
    TRY(read_header(file, index));
    int64_t last = index->sequences - 1, offset = 0;
    int32_t length = 0;
    if (last >= 0) {
        TRY(file_read(&index->file, (int64_t)sizeof(Header) + 4 * last, &length, sizeof length));
        TRY(file_read(&index->file, offsets_start(index) + 8 * last, &offset, sizeof offset));
    }
    if (length < 0 || offset < 0 || offset > INT64_MAX / 2)
        return fail(ERROR_INPUT, "%s is damaged", index->file.path);
    return flat_measure(file, offset / file->type.width + length);
}

/* Turns a sequence's number into the offset of its first token; -1 if there is no such sequence. */
static Status locate(const TokenFile *file, int64_t *place) {
    const Index *index = file->state;
    if (*place < 0 || *place >= index->sequences) {
        *place = *place == index->sequences ? file->count : -1;
        return OK;
    }
    TRY(file_read(&index->file, offsets_start(index) + 8 * *place, place, sizeof *place));
    *place = *place < 0 ? -1 : *place / file->type.width;
    return OK;
}

static Status read_documents(TokenFile *file, int64_t first, int64_t count, Span *spans) {
    const Index *index = file->state;
    int64_t *offsets = NEW(int64_t, count + 1);
    Status status = file_read(&index->file, offsets_start(index) + 8 * (index->sequences + first),
                              offsets, 8 * (count + 1));
    for (int64_t i = 0; i <= count && status == OK; i++)
        status = locate(file, &offsets[i]);
    spans_between(offsets, count, spans);
    free(offsets);
    return status;
}

static void list_sides(const TokenFile *file, Names *paths) {
    names_add(paths, ((const Index *)file->state)->file.path);
}

static void close_pair(TokenFile *file) {
    file_close(&((Index *)file->state)->file);
}

const TokenFormat megatron_format = {.name = "Megatron",
                                     .suffixes = {".bin"},
                                     .side_suffixes = {".idx"},
                                     .recognises = recognises,
                                     .open = open_pair,
                                     .read = flat_read,
                                     .read_documents = read_documents,
                                     .list_sides = list_sides,
                                     .close = close_pair};
