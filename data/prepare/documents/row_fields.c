#include "data/prepare/documents/row_fields.h"

#include <assert.h>
#include <strings.h>

#include "data/corpus/json/field_names.h"

enum { MAX_UNUSED = 32, MAX_NAME_BYTES = 60 };

static bool was_used(const RowReader *reader, const char *name) {
    for (int i = 0; i < reader->used_count; i++)
        if (strcmp(reader->used[i], name) == 0)
            return true;
    return false;
}

Value row_peek(const RowReader *reader, const Value *row, const char *name) {
    return columns_get(reader->settings->columns, row, name);
}

static const char *column_of(const RowReader *reader, const Value *row, const char *name) {
    int mapping = columns_mapping(reader->settings->columns, row, name);
    return mapping < 0 ? name : reader->settings->columns->columns[mapping];
}

Path row_mapping_quoted(const RowReader *reader, const Value *row, const char *field,
                        const char *name) {
    return shell_quoted(path_format("%s=%.60s", field, column_of(reader, row, name)).text);
}

Value row_use(RowReader *reader, const Value *row, const char *name) {
    Value value = row_peek(reader, row, name);
    const char *column = column_of(reader, row, name);
    if (column != name)
        reader->batch->effects |=
            EFFECT_MAPPING(columns_mapping(reader->settings->columns, row, name));
    if (value.kind != VALUE_ABSENT && !was_used(reader, column)) {
        assert(reader->used_count < COUNT_OF(reader->used));
        reader->used[reader->used_count++] = column;
    }
    return value;
}

static bool is_switch(const Value *value) {
    return (value->kind == VALUE_BOOLEAN || value->kind == VALUE_INTEGER) &&
           (value->number == 0 || value->number == 1);
}

Status refuse_weight(const char *field) {
    return fail(ERROR_INPUT,
                "\"%s\" is not 0, 1, true or false; a token is trained on in full, or not at all",
                field);
}

static Status note_given(void *any, const char *name, const Value *value) {
    (void)name;
    *(bool *)any |= value_is_given(value);
    return OK;
}

/* A table gives every row every field of an object, if only as null. */
static Status refuse_if_given(RowReader *reader, const Value *row, const char *field) {
    if (was_used(reader, column_of(reader, row, field)))
        return OK;
    Value value = row_use(reader, row, field);
    bool given = value.kind != VALUE_OBJECT && value_has_any(&value);
    value_each_field(&value, note_given, &given);
    if (!given)
        return OK;
    if (name_is_among(field, NAMES(CHAT_FIELDS)))
        return fail(ERROR_INPUT,
                    "a plain prompt and completion have no place for \"%s\"; give --as-chat",
                    field);
    return fail(ERROR_INPUT,
                "\"%s\" changes what the example means, and is not supported; remove it, or "
                "give rows of input_ids and labels",
                field);
}

/* A table of text, such as a CSV file, spells the two out. */
static void apply_verdict(RowReader *reader, const Value *row, const char *field) {
    Value value = row_peek(reader, row, field);
    bool is_text = value.kind == VALUE_STRING;
    bool is_false = is_text ? strcasecmp(value.text, "false") == 0 : !value.number;
    if (value.kind == VALUE_BOOLEAN ||
        (is_text && (is_false || strcasecmp(value.text, "true") == 0))) {
        row_use(reader, row, field);
        reader->unwanted |= is_false;
    }
}

/* Beside a plain document, a label or a weight may describe what the text is about. */
Status row_fields_apply(RowReader *reader, const Value *row) {
    if (reader->settings->legacy)
        return OK;
    bool is_example = reader->kind >= DOCUMENT_LABELLED;
    EACH_NAME (field, "train", WEIGHT_FIELDS) {
        Value weight = row_peek(reader, row, *field);
        if (is_switch(&weight))
            reader->unwanted |= !row_use(reader, row, *field).number;
        else if (is_example && value_is_given(&weight))
            return refuse_weight(*field);
    }
    if (!is_example)
        return OK;
    EACH_NAME (field, VERDICT_FIELDS)
        apply_verdict(reader, row, *field);
    if (reader->kind == DOCUMENT_LABELLED)
        return OK;
    EACH_NAME (field, CHAT_FIELDS, UNSUPPORTED_FIELDS)
        TRY(refuse_if_given(reader, row, *field));
    for (const char *const *field = row_attachments; *field; field++)
        TRY(refuse_if_given(reader, row, *field));
    return OK;
}

Status row_system_prompt(RowReader *reader, const Value *row, Value *prompt) {
    *prompt = (Value){0};
    if (reader->settings->legacy)
        return OK;
    EACH_NAME (field, SYSTEM_FIELDS) {
        Value value = row_use(reader, row, *field);
        if (!value_has_any(&value))
            continue;
        if (value.kind != VALUE_STRING)
            return fail(ERROR_INPUT, "the field \"%s\" is %s, not a string", *field,
                        value_described(&value));
        if (prompt->kind && strcmp(prompt->text, value.text) != 0)
            return fail(ERROR_INPUT, "\"%s\" is a second system prompt; keep one", *field);
        *prompt = value;
    }
    return OK;
}

/* It goes into the log, so it is cut at a control character. */
void unused_fields_add(Names *unused, const char *name) {
    int bytes = (int)strnlen(name, MAX_NAME_BYTES);
    for (int i = 0; i < unused->count; i++)
        if (strncmp(unused->items[i], name, (size_t)bytes) == 0 && !unused->items[i][bytes])
            return;
    if (unused->count < MAX_UNUSED)
        APPEND(unused->items, unused->count) = memory_format("%.*s", bytes, name);
}

static Status note_if_unused(void *context, const char *name, const Value *value) {
    RowReader *reader = context;
    if (value_is_given(value) && !was_used(reader, name))
        unused_fields_add(&reader->batch->unused, name);
    return OK;
}

void row_fields_note_unused(RowReader *reader, const Value *row) {
    value_each_field(row, note_if_unused, reader);
}
