#include "data/corpus/json/row_syntax.h"

#include "base/json.h"
#include "data/corpus/json/json_repair.h"

enum { MAX_DIAGNOSED_BYTES = 8 << 20 };

/* Jansson says where the fault is, which simdjson does not. */
static Status diagnose(const Source *source, const char *text, const RowSpan *row) {
    Path reason = path_format("%s", error_message());
    TRY(source_check_no_nuls(source, text, row->bytes, row->line));
    TRY(source_check_text(source, text, row->bytes, row->line));
    json_error_t error = {0};
    if (row->bytes <= MAX_DIAGNOSED_BYTES && !strstr(reason.text, "nesting") &&
        json_check_size(text, row->bytes, JSON_MEMORY_BYTES) == OK)
        json_decref(json_loadb(text, (size_t)row->bytes,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error));
    error.text[strcspn(error.text, "\r\n")] = '\0';
    return fail(ERROR_INPUT, "%s: %s %lld: not valid JSON: %s", source->name.text, source->unit,
                (long long)(row->line + max64(error.line - 1, 0)),
                error.text[0] ? error.text : reason.text);
}

Status row_syntax_parse(RowParser *parser, Batch *batch, const RowSpan *span, bool repairs_pairs,
                        Repairs *repairs, Value *row) {
    const Source *source = &batch->source;
    char *text = batch->text.data + span->start, *end = text + span->bytes;
    Status status = row_parse(parser, text, span->bytes, row);
    repairs->half_pairs =
        status == ERROR_INPUT && repairs_pairs && json_repair_half_pairs(text, end);
    repairs->numbers = status == ERROR_INPUT && json_repair_numbers(text, end);
    if (repairs->half_pairs || repairs->numbers)
        status = row_parse(parser, text, span->bytes, row);
    if (status == ERROR_INPUT)
        return diagnose(source, text, span);
    if (status == OK && row->kind != VALUE_OBJECT)
        return fail(ERROR_INPUT, "%s: %s %lld: the row is %s, not an object with fields",
                    source->name.text, source->unit, (long long)span->line, value_described(row));
    return status;
}
