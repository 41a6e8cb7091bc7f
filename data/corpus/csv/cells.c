#include "data/corpus/csv/cells.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "data/corpus/csv/python_notation.h"
#include "data/corpus/json/field_names.h"

CellKind cell_kind(const Columns *columns, const char *column) {
    const char *field = columns_field_of(columns, column);
    if (columns->content && strcmp(field, columns->content) == 0)
        return CELL_CONTENT;
    if (strcmp(field, "text") == 0)
        return CELL_DOCUMENT;
    if (strcmp(field, "prompt") == 0)
        return CELL_PROMPT;
    if (strcmp(field, "completion") == 0)
        return CELL_ANSWER;
    if (name_is_among(field, NAMES("chosen", "rejected")))
        return CELL_PAIRED;
    if (name_is_among(field, NAMES("instruction", "input", "output", SYSTEM_FIELDS)))
        return CELL_TEXT;
    return name_is_among(field, row_fields) || name_is_among(field, row_companions) ||
                   name_is_among(field, row_attachments)
               ? CELL_VALUE
               : CELL_TEXT;
}

static void add(Text *row, const char *text) {
    text_add(row, text, (int64_t)strlen(text));
}

/* Bytes that are not UTF-8 go on, to be refused with their row. */
void cell_write_string(Cell cell, Text *row) {
    int64_t done = 0;
    add(row, "\"");
    for (int64_t at = 0; at < cell.bytes; at++) {
        unsigned char byte = (unsigned char)cell.text[at];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        char escape[8];
        snprintf(escape, sizeof escape, "\\u%04x", byte);
        text_add(row, cell.text + done, at - done);
        add(row, escape);
        done = at + 1;
    }
    text_add(row, cell.text + done, cell.bytes - done);
    add(row, "\"");
}

static Status take_first(void *first, const Value *item) {
    *(Value *)first = *item;
    return ERROR_INPUT; /* only to stop */
}

static bool suits(const Value *value, CellKind kind) {
    Value first = {0};
    value_each(value, take_first, &first);
    if (value_field(value, "content").kind || value_field(value, "value").kind)
        first = *value;
    Value role = value_field(&first, "role");
    role = role.kind ? role : value_field(&first, "from");
    if (kind == CELL_VALUE)
        return value->kind != VALUE_STRING;
    if (role.kind != VALUE_STRING)
        return kind == CELL_CONTENT && first.kind == VALUE_INTEGER;
    return kind != CELL_ANSWER ||
           name_is_among(role.text, NAMES("assistant", "gpt", "model", "function_call"));
}

/* Adds the cell as it is, if it is JSON that suits. */
static bool write_json(Cell cell, CellKind kind, RowParser *parser, Text *row) {
    static const char padding[ROW_PADDING];
    int64_t start = row->bytes;
    Value value;
    text_add(row, cell.text, cell.bytes);
    text_add(row, padding, sizeof padding);
    bool is_json =
        row_parse(parser, row->data + start, cell.bytes, &value) == OK && suits(&value, kind);
    row->bytes = start + (is_json ? cell.bytes : 0);
    for (char *at = row->data + start; at < row->data + row->bytes; at++)
        *at = *at == '\n' ? (char)' ' : *at;
    return is_json;
}

static bool write_python(Cell cell, CellKind kind, RowParser *parser, Text *row) {
    Text json = {0};
    python_notation_to_json(cell, &json);
    bool written = write_json((Cell){json.data, json.bytes}, kind, parser, row);
    free(json.data);
    return written;
}

static bool is(Cell cell, const char *word) {
    return cell.bytes == (int64_t)strlen(word) && strncasecmp(cell.text, word, strlen(word)) == 0;
}

/* Such a cell would otherwise be trained on as text. */
static bool begins_like_messages(Cell cell, CellKind kind) {
    EACH_NAME (start, "[{'role':", "[{'content':", "[{'from':", "[{\"role\":", "[{\"content\":",
               "[{\"from\":")
        if (cell.bytes > (int64_t)strlen(*start) && memcmp(cell.text, *start, strlen(*start)) == 0)
            return kind != CELL_ANSWER ||
                   memmem(cell.text, (size_t)cell.bytes, "'assistant'", strlen("'assistant'"));
    return false;
}

Status cell_write(Cell cell, CellKind kind, RowParser *parser, Text *row) {
    Cell bare = cell_trimmed(cell);
    if ((kind == CELL_VALUE ? bare : cell).bytes == 0) {
        add(row, kind == CELL_DOCUMENT || kind == CELL_CONTENT ? "\"\"" : "null");
        return OK;
    }
    if (kind == CELL_VALUE && (is(bare, "true") || is(bare, "false"))) {
        add(row, is(bare, "true") ? "true" : "false");
        return OK;
    }
    bool is_list = bare.bytes && *bare.text == '[', is_object = bare.bytes && *bare.text == '{';
    bool may_be_json = kind == CELL_VALUE || (kind >= CELL_PROMPT && is_list) ||
                       ((kind == CELL_ANSWER || kind == CELL_PAIRED) && is_object);
    if (may_be_json && (write_json(bare, kind, parser, row) ||
                        ((is_list || is_object) && write_python(bare, kind, parser, row))))
        return OK;
    if (may_be_json && begins_like_messages(bare, kind))
        return fail(ERROR_INPUT, "the cell begins as a list of messages, but is neither JSON nor "
                                 "Python's literals; write it with json.dumps()");
    cell_write_string(cell, row);
    return OK;
}
