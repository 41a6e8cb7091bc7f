#include "engine/telemetry/lines.h"

#include <fcntl.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"

#define LINE_START "{\"step\": "
#define LINE_END "}\n"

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

Status lines_open(Journal *lines, const char *run, int64_t step, const char *aside) {
    TRY(journal_open(lines, path_join(run, METRICS_FILE).text));
    File *file = &lines->file;
    int64_t end = 0;
    char *block = NEW(char, BLOCK_BYTES);
    Status status = step > 0 ? find_end(file, step, block, &end) : OK;
    free(block);
    if (status != OK || end == file->bytes)
        return status;
    TRY(file_copy(file, end, aside));
    log_info("set the metrics past step %lld aside as %s", (long long)max64(step, 0), aside);
    if (ftruncate(file->descriptor, end) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot shorten %s", file->path);
    file->bytes = end;
    return OK;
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

/* The values and the line's end, after `start`. NULL, with a warning, for want of memory. */
static char *print_line(const char *start, const Values *values) {
    char *text = NULL;
    FILE *stream = open_memstream(&text, &(size_t){0});
    if (stream) {
        fputs(start, stream);
        for (int i = 0; i < values->count; i++)
            print_value(stream, &values->items[i]);
        fputs(LINE_END, stream);
        if (fclose(stream) == 0)
            return text;
    }
    free(text);
    log_warning("no memory for a line of the metrics");
    return NULL;
}

void lines_add(Journal *lines, int64_t step, const Values *values) {
    char start[32];
    snprintf(start, sizeof start, LINE_START "%lld", (long long)step);
    char *text = print_line(start, values);
    if (text)
        journal_add(lines, text, (int64_t)strlen(text));
    free(text);
}

static bool last_line_lacks(const File *file, int64_t step, const char *values) {
    char *block = NEW(char, BLOCK_BYTES + 1);
    int64_t start = 0;
    bool lacks = find_end(file, step - 1, block, &start) == OK && start < file->bytes &&
                 file->bytes - start <= BLOCK_BYTES &&
                 file_read(file, start, block, file->bytes - start) == OK &&
                 !memmem(block, (size_t)(file->bytes - start), values, strcspn(values, ":"));
    free(block);
    return lacks;
}

/* One write over the line's end, so that a kill leaves the old line or the new. */
void lines_amend(Journal *lines, int64_t step, const Values *values) {
    File *file = &lines->file;
    char *text = print_line("", values);
    if (text && values->count > 0 && last_line_lacks(file, step, text)) {
        int64_t at = file->bytes - (int64_t)strlen(LINE_END), bytes = (int64_t)strlen(text);
        int descriptor = open(file->path, O_WRONLY | O_CLOEXEC);
        if (pwrite(descriptor, text, (size_t)bytes, at) != bytes || fdatasync(descriptor) != 0)
            log_warning("%s lacks the scores of step %lld", file->path, (long long)step);
        close(descriptor);
        file->bytes = lseek(file->descriptor, 0, SEEK_END);
    }
    free(text);
}
