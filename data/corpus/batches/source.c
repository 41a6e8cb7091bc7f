#include "data/corpus/batches/source.h"

#include <string.h>

#include "base/unicode.h"

int64_t count_lines(const char *text, int64_t bytes) {
    int64_t lines = 0;
    for (int64_t at = 0; at < bytes; at++, lines++) {
        const char *end = memchr(text + at, '\n', (size_t)(bytes - at));
        if (!end)
            break;
        at = end - text;
    }
    return lines;
}

Status source_check_text(const Source *source, const char *text, int64_t bytes,
                         int64_t first_line) {
    int64_t valid = utf8_valid_bytes(text, bytes);
    if (valid == bytes)
        return OK;
    return fail(ERROR_INPUT,
                "%s: %s %lld is not valid %s text; convert the file, with iconv for example",
                source->name.text, source->unit, (long long)(first_line + count_lines(text, valid)),
                source->encoding);
}

Status source_check_no_nuls(const Source *source, const char *text, int64_t bytes,
                            int64_t first_line) {
    static const char run[8];
    const char *first = memchr(text, '\0', (size_t)bytes);
    const char *found =
        first ? memmem(first, (size_t)(text + bytes - first), run, sizeof run) : NULL;
    if (!found)
        return OK;
    return fail(ERROR_INPUT, "%s: %s %lld " FILLED_WITH_NULS, source->name.text, source->unit,
                (long long)(first_line + count_lines(text, found - text)));
}
