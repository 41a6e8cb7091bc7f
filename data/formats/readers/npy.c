/* NumPy's .npy: a magic number, a version, a header that is a Python dict, then the array. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/readers/flat.h"

enum { MAX_HEADER_BYTES = 65536 };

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

static Status open_array(TokenFile *file) {
    unsigned char start[12];
    TRY(file_read(&file->file, 0, start, sizeof start));
    if (start[6] < 1 || start[6] > 3)
        return fail(ERROR_INPUT, ".npy version %d is not supported", start[6]);
    int64_t prefix = start[6] == 1 ? 10 : 12, length = 0;
    for (int64_t i = prefix - 1; i >= 8; i--)
        length = length << 8 | start[i];
    if (length > MAX_HEADER_BYTES)
        return fail(ERROR_INPUT, "the array's header is damaged");
    file->start = prefix + length;

    Status status;
    int64_t promised;
    char *header = NEW(char, length + 1);
    TRY_OR_DONE(file_read(&file->file, prefix, header, length));
    TRY_OR_DONE(parse_type(header, &file->type));
    TRY_OR_DONE(parse_shape(header, &promised));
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
