#include "engine/telemetry/lines.h"

#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"

#define LINE_START "{\"step\": "

enum { BLOCK_BYTES = 1 << 16 };

/* Whether a whole line starts at `line` and is of `step` or before. */
static bool is_kept(const char *line, const char *end, int64_t step) {
    return end - line > (ptrdiff_t)strlen(LINE_START) &&
           memcmp(line, LINE_START, strlen(LINE_START)) == 0 && end[-1] == '}' &&
           strtoll(line + strlen(LINE_START), NULL, 10) <= step;
}

/* Looks from the end, so that a long run resumes as quickly as a short one. */
static Status find_end(const File *file, int64_t step, char *block, int64_t *end) {
    for (*end = file->bytes; *end > 0;) {
        int64_t start = max64(0, *end - BLOCK_BYTES);
        TRY(file_read(file, start, block, *end - start));
        char *newline = memrchr(block, '\n', (size_t)(*end - start));
        while (newline) {
            char *before = memrchr(block, '\n', (size_t)(newline - block));
            if ((before || start == 0) && is_kept(before ? before + 1 : block, newline, step)) {
                *end = start + (newline - block) + 1;
                return OK;
            }
            if (!before)
                break;
            newline = before;
        }
        /* Go on from the first line's end, unless that is where this block ended too. */
        int64_t next = newline && start > 0 ? start + (newline - block) + 1 : start;
        *end = next < *end ? next : start;
    }
    return OK;
}

Status lines_open(Journal *lines, const char *run, int64_t step) {
    TRY(journal_open(lines, path_join(run, METRICS_FILE).text));
    File *file = &lines->file;
    int64_t end = 0;
    char *block = NEW(char, BLOCK_BYTES);
    Status status = step > 0 ? find_end(file, step, block, &end) : OK;
    free(block);
    if (status == OK && end < file->bytes && ftruncate(file->descriptor, end) != 0)
        status = fail_errno(ERROR_SYSTEM, "cannot shorten %s", file->path);
    file->bytes = end;
    return status;
}

static void print_value(FILE *stream, const Value *value) {
    fprintf(stream, ", \"%s%s%s\": ", value->is_score ? value->group : "",
            value->is_score ? "_" : "", value->name);
    if (value->type == VALUE_TRUTH)
        fputs(value->number != 0 ? "true" : "false", stream);
    else if (value->type == VALUE_WHOLE)
        fprintf(stream, "%.0f", value->number);
    else
        fputs(isfinite(value->number) ? digits_of(value->number).text : "null", stream);
}

void lines_add(Journal *lines, int64_t step, const Values *values) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream) {
        log_warning("no memory for the metrics of step %lld", (long long)step);
        return;
    }
    fprintf(stream, LINE_START "%lld", (long long)step);
    for (int i = 0; i < values->count; i++)
        print_value(stream, &values->items[i]);
    fputs("}\n", stream);
    if (fclose(stream) == 0)
        journal_add(lines, text, (int64_t)bytes);
    free(text);
}
