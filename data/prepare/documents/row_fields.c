#include "data/prepare/documents/row_fields.h"

#include <assert.h>
#include <strings.h>

#include "data/corpus/json/field_names.h"

#define EACH_NAME(name, ...)                                                                       \
    for (const char *const *(name) = (const char *const[]){__VA_ARGS__, NULL}; *(name); (name)++)

enum { MAX_UNUSED = 32, MAX_NAME_BYTES = 60 };

static bool was_used(const RowReader *reader, const char *name) {
    for (int i = 0; i < reader->used_count; i++)
        if (strcmp(reader->used[i], name) == 0)
            return true;
    return false;
}

Value row_use(RowReader *reader, const Value *row, const char *name) {
    Value value = value_field(row, name);
    if (value.kind != VALUE_ABSENT && !was_used(reader, name)) {
        assert(reader->used_count < COUNT_OF(reader->used));
        reader->used[reader->used_count++] = name;
    }
    return value;
}

static bool is_switch(const Value *value) {
    return (value->kind == VALUE_BOOLEAN || value->kind == VALUE_INTEGER) &&
           (value->number == 0 || value->number == 1);
}

static Status refuse_weight(const char *field) {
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
    if (was_used(reader, field))
        return OK;
    Value value = row_use(reader, row, field);
    bool given = value.kind != VALUE_OBJECT && value_has_any(&value);
    value_each_field(&value, note_given, &given);
    return given
               ? fail(ERROR_INPUT,
                      "\"%s\" changes what the example means, and is not supported; remove it, or "
                      "give rows of input_ids and labels",
                      field)
               : OK;
}

/* A table of text, such as a CSV file, spells the two out. */
static void apply_verdict(RowReader *reader, const Value *row, const char *field) {
    Value value = value_field(row, field);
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
        Value weight = value_field(row, *field);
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
    EACH_NAME (field, UNSUPPORTED_FIELDS)
        TRY(refuse_if_given(reader, row, *field));
    for (const char *const *field = row_attachments; *field; field++)
        TRY(refuse_if_given(reader, row, *field));
    return OK;
}

typedef struct {
    RowReader *reader;
    bool marked, trained;
} Turn;

/* The names are OpenAI's and Mistral's, axolotl's, LLaMA-Factory's, ms-swift's and torchtune's. */
static Status apply_turn_field(void *context, const char *name, const Value *value) {
    Turn *turn = context;
    if (!value_is_given(value))
        return OK;
    EACH_NAME (field, "role", "content", "tool_calls", "function_call")
        if (strcmp(name, *field) == 0)
            return OK;
    EACH_NAME (field, "weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask",
               "train", "training", "trainable", "masked")
        if (strcmp(name, *field) == 0) {
            turn->marked = true;
            turn->trained &= value->number != (strcmp(*field, "masked") == 0);
            return is_switch(value) ? OK : refuse_weight(*field);
        }
    EACH_NAME (field, "train_detail", "training_detail", "mask")
        if (strcmp(name, *field) == 0 && value_has_any(value))
            return fail(ERROR_INPUT,
                        "\"%s\" is not supported; give the message a \"weight\" of 0 or 1, or give "
                        "rows of input_ids and labels",
                        *field);
    unused_fields_add(&turn->reader->batch->unused,
                      path_format("%.*s (of messages)", MAX_NAME_BYTES / 2, name).text);
    return OK;
}

Status turn_fields_apply(RowReader *reader, const Value *message, bool *trained) {
    Turn turn = {reader, .trained = true};
    if (!reader->settings->legacy)
        TRY(value_each_field(message, apply_turn_field, &turn));
    if (turn.marked)
        *trained = turn.trained;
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
    int bytes = 0;
    while (bytes < MAX_NAME_BYTES && (unsigned char)name[bytes] >= ' ')
        bytes++;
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
