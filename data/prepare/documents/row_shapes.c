#include "data/prepare/documents/row_shapes.h"

#include "data/corpus/json/field_names.h"
#include "data/prepare/documents/chat_row.h"
#include "data/prepare/documents/completion_row.h"
#include "data/prepare/documents/row_fields.h"
#include "data/prepare/documents/token_row.h"

static Status need_tokenizer(RowReader *reader) {
    reader->fatal = !reader->encoder;
    return reader->encoder ? OK : fail(ERROR_INPUT, NEEDS_TOKENIZER);
}

static Status read_text(RowReader *reader, const Value *text) {
    Ids *ids = &reader->batch->ids;
    int64_t start = ids->count;
    reader->kind = DOCUMENT_TEXT;
    TRY(need_tokenizer(reader));
    if (text->number == 0)
        return OK;
    TRY(row_reader_check_text(reader, text->text, text->number));
    TRY(text_encode(reader->encoder, text->text, text->number, true, ids));
    text_wrap(&reader->settings->ends, ids, NULL, start);
    return OK;
}

static Status read_completion(RowReader *reader, const Value *row) {
    Value prompt = row_use(reader, row, "prompt"), completion = row_use(reader, row, "completion");
    TRY(need_tokenizer(reader));
    bool are_strings = prompt.kind == VALUE_STRING && completion.kind == VALUE_STRING;
    if (!are_strings || reader->settings->completions_as_chat) {
        reader->batch->effects |= are_strings ? EFFECT_AS_CHAT : 0;
        return chat_row_read(reader, row, "prompt", "completion");
    }
    return completion_row_read(reader, row, prompt, completion);
}

static Status note_kind(void *kinds, const Value *item) {
    *(unsigned *)kinds |= 1u << item->kind;
    return OK;
}

static unsigned kinds_in(const Value *list) {
    unsigned kinds = 0;
    value_each(list, note_kind, &kinds);
    return kinds;
}

typedef struct {
    Path all;
    Names texts, chats;
} Keys;

static Status add_key(void *context, const char *name, const Value *value) {
    Keys *keys = context;
    if (strlen(keys->all.text) >= 200)
        return OK;
    Path shown = path_format("%.60s", name);
    keys->all = path_format("%s%s%s", keys->all.text, keys->all.text[0] ? ", " : "", shown.text);
    if (value->kind == VALUE_STRING)
        names_add(&keys->texts, shown.text);
    if (kinds_in(value) == 1u << VALUE_OBJECT)
        names_add(&keys->chats, shown.text);
    return OK;
}

static Status no_such_field(const RowReader *reader, const Value *row, const char *field) {
    const Columns *columns = reader->settings->columns;
    if (row_peek(reader, row, field).kind == VALUE_NULL)
        return fail(ERROR_INPUT, "the field \"%s\" is null, or an empty cell", field);
    Keys keys = {.all = {""}};
    value_each_field(row, add_key, &keys);
    Path advice = columns_advice(&keys.texts, &keys.chats);
    for (int i = columns->count - 1; i >= 0; i--)
        if (!value_field(row, columns->columns[i]).kind)
            advice =
                path_format("--column names \"%s\", which is not among them", columns->columns[i]);
    names_free(&keys.texts);
    names_free(&keys.chats);
    return fail(ERROR_INPUT, "the field \"%s\" is missing; the row has %s. %s", field,
                keys.all.text[0] ? keys.all.text : "none", advice.text);
}

static Status read_messages(RowReader *reader, const Value *row, const char *field) {
    TRY(need_tokenizer(reader));
    return chat_row_read(reader, row, NULL, field);
}

static Status read_field(RowReader *reader, const Value *row, const char *field) {
    Value value = row_use(reader, row, field);
    if (value.kind == VALUE_ABSENT)
        return no_such_field(reader, row, field);
    if (value.kind == VALUE_STRING)
        return read_text(reader, &value);
    if (value.kind != VALUE_LIST)
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not text, messages or ids", field,
                    value_described(&value));
    unsigned kinds = kinds_in(&value);
    if (kinds == 1u << VALUE_STRING)
        return fail(ERROR_INPUT,
                    "the field \"%s\" is a list of strings; make each a row, as with: jq -c "
                    "'{text: .%s[]}'",
                    field, field);
    if (!(kinds & 1u << VALUE_OBJECT))
        return token_row_read(reader, row, field);
    return read_messages(reader, row, field);
}

static bool has(const RowReader *reader, const Value *row, const char *field) {
    Value value = row_peek(reader, row, field);
    return value_is_given(&value);
}

/* Ids beside their text may be another tokenizer's, so they count only where the text cannot. */
static bool needs_ids(const RowReader *reader, const Value *row) {
    static const char *const records[] = {"loss_mask",       "completion_mask",
                                          "assistant_masks", "assistant_tokens_mask",
                                          "seq_lengths",     "cu_seqlens"};
    bool needed = !has(reader, row, "text") || has(reader, row, "labels") || !reader->encoder;
    for (int i = 0; i < COUNT_OF(records) && !reader->settings->legacy; i++)
        needed = needed || has(reader, row, records[i]);
    return needed;
}

static Status read_text_field(RowReader *reader, const Value *row, const char *field) {
    Value text = row_use(reader, row, field);
    if (text.kind != VALUE_STRING)
        return fail(ERROR_INPUT, "the field \"text\" is %s, not a string", value_described(&text));
    if (has(reader, row, "conversations") || has(reader, row, "conversation") ||
        (has(reader, row, "instruction") && has(reader, row, "output")))
        reader->batch->effects |= EFFECT_TEXT_BESIDE_CHAT;
    return read_text(reader, &text);
}

static Status read_prompted(RowReader *reader, const Value *row, const char *field) {
    return has(reader, row, field) ? read_completion(reader, row)
                                   : no_such_field(reader, row, field);
}

static Status read_alpaca(RowReader *reader, const Value *row, const char *field) {
    if (!row_peek(reader, row, field).kind)
        return no_such_field(reader, row, field);
    TRY(need_tokenizer(reader));
    return chat_row_read_alpaca(reader, row);
}

static bool has_pair(const RowReader *reader, const Value *row) {
    return !reader->settings->legacy && has(reader, row, "chosen") && has(reader, row, "rejected");
}

/* The field that holds a pair's prompt, or NULL. A conversation that has its answer is a copy of
 * the chosen one. */
static const char *prompt_field(RowReader *reader, const Value *row) {
    if (has(reader, row, "prompt"))
        return "prompt";
    EACH_NAME (name, "messages", "conversations", "conversation")
        if (chat_row_awaits_answer(reader, row, *name))
            return *name;
    return has(reader, row, "instruction") ? "instruction" : NULL;
}

/* Answers that have lost their question would be trained on all the same. */
static Status check_no_other_prompt(const RowReader *reader, const Value *row, Value chosen) {
    if (row_peek(reader, row, "prompt").kind == VALUE_NULL)
        return no_such_field(reader, row, "prompt");
    EACH_NAME (name, "question", "query", "problem", "input") {
        Value asked = row_peek(reader, row, *name);
        if (value_has_any(&asked) &&
            (asked.kind != VALUE_STRING || !strstr(chosen.text, asked.text)))
            return fail(ERROR_INPUT,
                        "the pair has no \"prompt\", but has \"%s\"; if that is its prompt, give: "
                        "--column %s",
                        *name, row_mapping_quoted(reader, row, "prompt", *name).text);
    }
    return OK;
}

static Status read_pair(RowReader *reader, const Value *row, const char *field) {
    Value answers[PAIR_SIDES];
    reader->batch->effects |= EFFECT_PAIR;
    for (int side = 0; side < PAIR_SIDES; side++) {
        answers[side] = row_use(reader, row, pair_field(side));
        if (!value_is_given(&answers[side]))
            return no_such_field(reader, row, pair_field(side));
    }
    TRY(need_tokenizer(reader));
    reader->fatal = reader->settings->train_on == TRAIN_ON_ALL;
    if (reader->fatal)
        return fail(ERROR_INPUT, "--train-on all cannot be used with pairs of preferences, of "
                                 "which only the answers are scored");
    field = prompt_field(reader, row);
    Value prompt = field ? row_use(reader, row, field) : (Value){0};
    bool are_strings = answers[0].kind == VALUE_STRING && answers[1].kind == VALUE_STRING &&
                       (!field || (prompt.kind == VALUE_STRING && strcmp(field, "prompt") == 0));
    if (are_strings && !field)
        TRY(check_no_other_prompt(reader, row, answers[0]));
    if (are_strings && !reader->settings->completions_as_chat)
        return completion_row_read_pair(reader, row, prompt, answers);
    reader->batch->effects |= are_strings ? EFFECT_AS_CHAT : 0;
    return chat_row_read_pair(reader, row, field);
}

typedef struct {
    const char *field, *answer; /* the second may be NULL */
    Status (*read)(RowReader *reader, const Value *row, const char *field);
} Shape;

/* In the order in which they are tried. */
static const Shape shapes[] = {
    {"input_ids", NULL, token_row_read},     {"messages", NULL, read_messages},
    {"prompt", "completion", read_prompted}, {"text", NULL, read_text_field},
    {"conversations", NULL, read_messages},  {"conversation", NULL, read_messages},
    {"instruction", "output", read_alpaca},  {"chosen", "rejected", read_pair},
};

static bool is_mapped(const RowReader *reader, const Value *row, const char *field) {
    return field && columns_mapping(reader->settings->columns, row, field) >= 0;
}

/* A conversation that awaits an answer is the prompt of a pair beside it. */
static Status read_shape(RowReader *reader, const Value *row, const Shape *shape) {
    bool beside_pair = shape->read != read_pair && has_pair(reader, row);
    if (beside_pair && shape->read == read_messages &&
        chat_row_awaits_answer(reader, row, shape->field))
        return read_pair(reader, row, NULL);
    reader->batch->effects |= beside_pair ? EFFECT_PAIR_UNREAD : 0;
    return shape->read(reader, row, shape->field);
}

/* A mapped prompt or instruction that has no answer of its own is a pair's too. */
static bool is_mapped_pair(const RowReader *reader, const Value *row, const Shape *shape) {
    return has_pair(reader, row) && !has(reader, row, shape->answer);
}

static bool fits(const RowReader *reader, const Value *row, const Shape *shape) {
    if (shape->read == read_pair)
        return has_pair(reader, row);
    if (shape->read == read_alpaca) /* the input may be all that is asked */
        return row_peek(reader, row, shape->field).kind && has(reader, row, shape->answer);
    return has(reader, row, shape->field) && (!shape->answer || has(reader, row, shape->answer)) &&
           (shape->read != token_row_read || needs_ids(reader, row));
}

Status row_shapes_read(RowReader *reader, const Value *row, const char *field) {
    const Shape *end = shapes + COUNT_OF(shapes);
    if (field)
        return read_field(reader, row, field);
    if (reader->settings->pairs)
        return read_pair(reader, row, NULL);
    for (const Shape *shape = shapes; shape < end; shape++) {
        if (!is_mapped(reader, row, shape->field) && !is_mapped(reader, row, shape->answer))
            continue;
        if (shape->answer && is_mapped_pair(reader, row, shape))
            return read_pair(reader, row, NULL);
        if (shape->answer && !has(reader, row, shape->answer))
            return no_such_field(reader, row, shape->answer);
        return read_shape(reader, row, shape);
    }
    for (const Shape *shape = shapes; shape < end; shape++)
        if (fits(reader, row, shape))
            return read_shape(reader, row, shape);
    if (row_peek(reader, row, "chosen").kind && row_peek(reader, row, "rejected").kind &&
        !reader->settings->legacy)
        return read_pair(reader, row, NULL); /* which names the one that is null */
    for (const Shape *shape = shapes; shape < end; shape++) {
        if (shape->answer && has(reader, row, shape->field))
            return no_such_field(reader, row, shape->answer);
        if (shape->answer && row_peek(reader, row, shape->field).kind &&
            row_peek(reader, row, shape->answer).kind)
            return no_such_field(reader, row, shape->field);
    }
    EACH_NAME (name, "messages", "conversations", "conversation")
        if (row_peek(reader, row, *name).kind)
            return no_such_field(reader, row, *name);
    if (row_peek(reader, row, "text").kind)
        return read_text_field(reader, row, "text");
    for (const Shape *shape = shapes; shape < end; shape++)
        if (row_peek(reader, row, shape->field).kind == VALUE_NULL)
            return no_such_field(reader, row, shape->field);
    return no_such_field(reader, row, "text");
}
