/* A row's JSON, and what is wrong with it. */
#include "base/json.h"
#include "data/corpus/pieces.h"
#include "data/corpus/rows.h"

/* U+FDD0, which Unicode keeps for a program's own use. */
#define HALF_PAIR "\xEF\xB7\x90"
#define HALF_PAIR_DIGITS "FDD0"

enum { MAX_DIAGNOSED_BYTES = 8 << 20, MAX_DIGITS = 18, ESCAPE_BYTES = 6 };

static int64_t run_of(const char *at, const char *end, const char *allowed) {
    const char *start = at;
    while (at < end && *at && strchr(allowed, *at))
        at++;
    return at - start;
}

/* Python writes NaN, Infinity and whole numbers of any size, which simdjson refuses. They occur in
 * scores and hashes, so they become a number that no field in use accepts. */
static bool replace_odd_numbers(char *at, const char *end) {
    bool quoted = false, changed = false;
    for (int64_t bytes; at < end; at += max64(bytes, 1)) {
        quoted ^= *at == '"';
        bytes = quoted ? (*at == '\\') * 2 : run_of(at, end, "0123456789.eE+NaInfity");
        if (!quoted && ((bytes == 3 && memcmp(at, "NaN", 3) == 0) ||
                        (bytes == 8 && memcmp(at, "Infinity", 8) == 0) ||
                        (bytes > MAX_DIGITS && run_of(at, end, "0123456789") == bytes))) {
            memset(at, ' ', (size_t)bytes);
            at[0] = '0', at[1] = '.', at[2] = '5';
            changed = true;
        }
    }
    return changed;
}

/* Whether \uD800 to \uDBFF is there or, with `second`, \uDC00 to \uDFFF. */
static bool is_surrogate(const char *at, const char *end, bool second) {
    return end - at >= ESCAPE_BYTES && at[0] == '\\' && at[1] == 'u' && (at[2] | ' ') == 'd' &&
           run_of(at + 3, at + 4, second ? "cdefCDEF" : "89abAB") == 1;
}

/* A program that cuts a string by UTF-16 units leaves half an emoji, which simdjson refuses. It
 * becomes a character that no field in use accepts. */
static bool replace_half_pairs(char *at, const char *end) {
    bool changed = false;
    for (; at < end && (at = memchr(at, '\\', (size_t)(end - at))); at += 2) {
        if (is_surrogate(at, end, false) && is_surrogate(at + ESCAPE_BYTES, end, true)) {
            at += ESCAPE_BYTES;
        } else if (is_surrogate(at, end, false) || is_surrogate(at, end, true)) {
            memcpy(at + 2, HALF_PAIR_DIGITS, ESCAPE_BYTES - 2);
            changed = true;
        }
    }
    return changed;
}

Status row_syntax_check_text(const RowReader *reader, const char *text, int64_t bytes) {
    if (reader->half_pairs && memmem(text, (size_t)bytes, HALF_PAIR, strlen(HALF_PAIR)))
        return fail(ERROR_INPUT, "invalid Unicode: the text has half of a surrogate pair, such as "
                                 "a \\ud83d that was cut from its emoji");
    return OK;
}

/* Jansson says where the fault is, which simdjson does not. */
static Status diagnose(const Source *source, const char *text, const Row *row) {
    Path reason = path_format("%s", error_message());
    TRY(check_no_nuls(source, text, row->bytes, row->line));
    TRY(check_text(source, text, row->bytes, row->line));
    json_error_t error = {0};
    if (row->bytes <= MAX_DIAGNOSED_BYTES && !strstr(reason.text, "nesting"))
        json_decref(json_loadb(text, (size_t)row->bytes,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error));
    error.text[strcspn(error.text, "\r\n")] = '\0';
    return fail(ERROR_INPUT, "%s: %s %lld: not valid JSON: %s", source->name.text, source->unit,
                (long long)(row->line + max64(error.line - 1, 0)),
                error.text[0] ? error.text : reason.text);
}

Status row_syntax_parse(RowReader *reader, Value *row) {
    const Source *source = &reader->batch->source;
    char *text = reader->batch->text.data + reader->row->start;
    int64_t bytes = reader->row->bytes;
    Status status = row_parse(reader->parser, text, bytes, row);
    reader->half_pairs = status == ERROR_INPUT && !reader->settings->legacy &&
                         replace_half_pairs(text, text + bytes);
    if (status == ERROR_INPUT && (replace_odd_numbers(text, text + bytes) || reader->half_pairs))
        status = row_parse(reader->parser, text, bytes, row);
    if (status == ERROR_INPUT)
        return diagnose(source, text, reader->row);
    if (status == OK && row->kind != VALUE_OBJECT)
        return fail(ERROR_INPUT, "%s: %s %lld: the row is %s, not an object with fields",
                    source->name.text, source->unit, (long long)reader->row->line,
                    value_described(row));
    return status;
}
