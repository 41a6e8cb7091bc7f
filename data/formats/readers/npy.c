/* NumPy's .npy: a magic number, a version, a header that is a Python dict, then the array. */
#include "data/formats/readers/npy.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/readers/flat.h"

enum { MAX_PREFIX_BYTES = 12, MAX_HEADER_BYTES = 65536 };

static bool recognises(const char *path, const unsigned char *start) {
    (void)path;
    return memcmp(start, "\x93NUMPY", 6) == 0;
}

/* The text after 'key': in the dict, or "" if it is not there. */
static const char *value_of(const char *header, const char *key) {
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static Status parse_type(const char *header, IntegerType *result) {
    const char *type = value_of(header, "descr");
    if (strlen(type) < 4 || !strchr("<>|=", type[0]) || !strchr("iu", type[1]) ||
        !strchr("1248", type[2]) || !strchr("'\"", type[3]))
        return fail(ERROR_INPUT, "the array's dtype is '%.*s'; tokens must be integers",
                    (int)min64((int64_t)strcspn(type, "'\""), 16), type);
    result->big_endian = type[0] == '>';
    result->is_signed = type[1] == 'i';
    result->width = type[2] - '0';
    return OK;
}

/* Rows of a two-dimensional array follow each other in the stream. */
static Status parse_shape(const char *header, int64_t *count) {
    const char *at = value_of(header, "shape");
    int dimensions = 0;
    *count = 1;
    for (at += *at == '('; *(at += strspn(at, " ,L")) != ')'; dimensions++) {
        char *end;
        int64_t size = strtoll(at, &end, 10);
        if (end == at || size < 0 || __builtin_mul_overflow(*count, size, count))
            return fail(ERROR_INPUT, "the array's header has no valid shape");
        at = end;
    }
    if (dimensions < 1 || dimensions > 2)
        return fail(ERROR_INPUT, "the array has %d dimensions; tokens have one, or two as rows",
                    dimensions);
    if (dimensions == 2 && value_of(header, "fortran_order")[0] != 'F')
        return fail(ERROR_INPUT,
                    "the array is in Fortran order; save numpy.ascontiguousarray() of it");
    return OK;
}

/* `start` has MAX_PREFIX_BYTES. */
static Status find_header(const unsigned char *start, Span *header) {
    if (start[6] < 1 || start[6] > 3)
        return fail(ERROR_INPUT, ".npy version %d is not supported", start[6]);
    *header = (Span){start[6] == 1 ? 10 : 12, 0};
    for (int64_t i = header->first - 1; i >= 8; i--)
        header->count = header->count << 8 | start[i];
    return header->count > MAX_HEADER_BYTES ? fail(ERROR_INPUT, "the array's header is damaged")
                                            : OK;
}

static Status parse_header(const char *header, IntegerType *type, int64_t *count) {
    TRY(parse_type(header, type));
    return parse_shape(header, count);
}

Status npy_parse(const char *data, int64_t bytes, NpyArray *array) {
    Span place;
    if (bytes < MAX_PREFIX_BYTES || !recognises(NULL, (const unsigned char *)data))
        return fail(ERROR_INPUT, "it is not a .npy file");
    TRY(find_header((const unsigned char *)data, &place));
    array->start = place.first + place.count;
    if (array->start > bytes)
        return fail(ERROR_INPUT, "the array's header is cut short");
    char *header = memory_format("%.*s", (int)place.count, data + place.first);
    Status status = parse_header(header, &array->type, &array->count);
    free(header);
    return status;
}

static Status open_array(TokenFile *file) {
    unsigned char start[MAX_PREFIX_BYTES];
    Span place;
    TRY(file_read(&file->file, 0, start, sizeof start));
    TRY(find_header(start, &place));
    file->start = place.first + place.count;

    Status status;
    int64_t promised;
    char *header = NEW(char, place.count + 1);
    TRY_OR_DONE(file_read(&file->file, place.first, header, place.count));
    TRY_OR_DONE(parse_header(header, &file->type, &promised));
    status = flat_measure(file, promised);
done:
    free(header);
    return status;
}

const TokenFormat npy_format = {.name = "NumPy",
                                .suffixes = {".npy"},
                                .recognises = recognises,
                                .open = open_array,
                                .read = flat_read};
