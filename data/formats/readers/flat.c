#include "data/formats/readers/flat.h"

#include <string.h>

static inline int64_t decode(IntegerType type, const unsigned char *bytes, const int width) {
    uint64_t value = 0;
    memcpy(&value, bytes, (size_t)width);
    value = type.big_endian ? __builtin_bswap64(value) : value << (64 - 8 * width);
    return type.is_signed ? (int64_t)value >> (64 - 8 * width)
                          : (int64_t)(value >> (64 - 8 * width));
}

/* From the end, so that nothing is overwritten before it is read. */
void integers_widen(IntegerType type, int64_t *values, int64_t count) {
    const unsigned char *bytes = (const unsigned char *)values;
    for (int64_t i = count - 1; i >= 0; i--)
        values[i] = type.width == 2   ? decode(type, bytes + 2 * i, 2)
                    : type.width == 4 ? decode(type, bytes + 4 * i, 4)
                    : type.width == 1 ? decode(type, bytes + i, 1)
                                      : decode(type, bytes + 8 * i, 8);
}

Status flat_read(TokenFile *file, int64_t first, int64_t count, int64_t *ids) {
    int width = file->type.width;
    TRY(file_read(&file->file, file->start + first * width, ids, count * width));
    integers_widen(file->type, ids, count);
    return OK;
}

Status flat_measure(TokenFile *file, int64_t promised) {
    int64_t bytes = file->file.bytes - file->start;
    file->count = bytes > 0 ? bytes / file->type.width : 0;
    if (promised >= 0 && promised != file->count)
        return fail(ERROR_INPUT, "it should have %lld tokens and holds %lld%s", (long long)promised,
                    (long long)file->count, file->count < promised ? "; it is cut short" : "");
    if (bytes % file->type.width != 0)
        return fail(ERROR_INPUT, "its %lld bytes are not a whole number of %d-bit tokens",
                    (long long)bytes, 8 * file->type.width);
    return OK;
}

void spans_between(const int64_t *offsets, int64_t count, Span *spans) {
    for (int64_t i = 0; i < count; i++)
        spans[i] = (Span){offsets[i],
                          offsets[i] < 0 || offsets[i + 1] < 0 ? -1 : offsets[i + 1] - offsets[i]};
}
