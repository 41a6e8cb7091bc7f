#include "data/prepare/documents/chat_row.h"

#include <stdlib.h>

#include "data/corpus/json/field_names.h"
#include "data/prepare/documents/chat_message.h"
#include "data/prepare/documents/chat_tools.h"
#include "data/prepare/documents/row_fields.h"

typedef struct {
    RowReader *reader;
    const Value *row;
    json_t *messages, *tools, *variables;
    Trained *trained; /* [count] */
    int64_t count;
    int64_t answers; /* the assistant's messages outside a prompt, and any other that is trained */
} Builder;

static bool has_role(const json_t *message, const char *role) {
    return strcmp(json_string_value(json_object_get(message, "role")), role) == 0;
}

/* Takes over `message`. */
static void add(Builder *builder, json_t *message, Trained trained, bool in_prompt) {
    bool is_answer = has_role(message, "assistant"),
         all = builder->reader->settings->train_on == TRAIN_ON_ALL;
    builder->answers += all || trained == TRAINED_ALWAYS || (is_answer && !in_prompt);
    if (trained == TRAINED_BY_RULE && in_prompt && !all)
        trained = TRAINED_NEVER;
    if (trained == TRAINED_BY_RULE && (is_answer || all))
        builder->reader->batch->effects |= EFFECT_TRAIN_ON;
    json_array_append_new(builder->messages, message);
    APPEND(builder->trained, builder->count) = trained;
}

/* Takes over `content`. */
static void add_plain(Builder *builder, const char *role, json_t *content) {
    add(builder, json_pack("{s:s, s:o}", "role", role, "content", content), TRAINED_BY_RULE, false);
}

static Status add_message(Builder *builder, json_t *given, bool in_prompt) {
    json_t *message = json_object();
    Trained trained = TRAINED_BY_RULE;
    Status status = chat_message_read(builder->reader, given, builder->tools, message, &trained);
    if (status == OK)
        add(builder, json_incref(message), trained, in_prompt);
    json_decref(message);
    return status;
}

static Status add_messages(Builder *builder, const char *field, bool in_prompt) {
    json_t *list;
    Status status = row_json_field(builder->reader, builder->row, field, &list);
    if (json_is_object(list) && name_is_among(field, NAMES("completion", "chosen", "rejected")))
        list = json_pack("[o]", list);
    if (status == OK && list && !json_is_array(list))
        status = fail(ERROR_INPUT, "the field \"%s\" is %s, not a list of messages", field,
                      row_json_described(list));
    for (size_t i = 0; i < json_array_size(list) && status == OK; i++)
        status = error_context(add_message(builder, json_array_get(list, i), in_prompt), "%s[%zu]",
                               field, i);
    json_decref(list);
    return status;
}

static Status add_string_or_messages(Builder *builder, const char *field, bool is_prompt) {
    Value value = row_use(builder->reader, builder->row, field);
    bool is_message = value_field(&value, "role").kind || value_field(&value, "from").kind;
    if (value.kind == VALUE_LIST || (is_message && !is_prompt))
        return add_messages(builder, field, is_prompt);
    if (value.kind != VALUE_STRING)
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not a string or a list of messages",
                    field, value_described(&value));
    add_plain(builder, is_prompt ? "user" : "assistant", value_to_json(&value, false));
    return OK;
}

/* The row's own system prompt goes first, unless the messages already begin with it. */
static Status add_system_prompt(Builder *builder) {
    Value prompt;
    TRY(row_system_prompt(builder->reader, builder->row, &prompt));
    if (!prompt.kind)
        return OK;
    json_t *first = json_array_get(builder->messages, 0);
    if (!has_role(first, "system") && !has_role(first, "developer")) {
        first = json_pack("{s:s}", "role", "system");
        json_array_insert_new(builder->messages, 0, first);
        APPEND(builder->trained, builder->count) = TRAINED_BY_RULE;
        memmove(builder->trained + 1, builder->trained,
                (size_t)(builder->count - 1) * sizeof(Trained));
        builder->trained[0] = TRAINED_BY_RULE;
    }
    const json_t *own = json_object_get(first, "content");
    if (json_string_length(own) > 0 && strcmp(json_string_value(own), prompt.text) != 0)
        return fail(ERROR_INPUT, "the row's system prompt differs from the system message that "
                                 "its conversation begins with; keep one");
    json_object_set_new(first, "content", value_to_json(&prompt, false));
    return OK;
}

static Status read_variables(Builder *builder) {
    const char *field = "chat_template_kwargs";
    if (builder->reader->settings->legacy)
        return OK;
    TRY(row_json_field(builder->reader, builder->row, field, &builder->variables));
    if (builder->variables && !json_is_object(builder->variables))
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not an object", field,
                    row_json_described(builder->variables));
    return error_context(row_json_settle(builder->variables), "%s", field);
}

static Status begin(RowReader *reader, const Value *row, Builder *builder) {
    *builder = (Builder){reader, row, .messages = json_array()};
    reader->kind = DOCUMENT_CHAT;
    TRY(read_variables(builder));
    return reader->settings->legacy ? OK : chat_tools_read(reader, row, &builder->tools);
}

static Status encode(Builder *builder, const char *field) {
    RowReader *reader = builder->reader;
    if (builder->answers == 0)
        return fail(ERROR_INPUT, "\"%s\" has no message from the assistant to train on", field);
    TRY(add_system_prompt(builder));
    reader->fatal = reader->settings->chat_failure->status != OK;
    TRY(failure_raise(reader->settings->chat_failure));
    reader->batch->effects |= EFFECT_TEMPLATE;
    Examples examples = {0};
    Conversation conversation = {
        .messages = builder->messages,
        .tools = builder->tools,
        .variables = json_object_size(builder->variables) ? builder->variables : NULL,
        .trained = builder->trained};
    Status status = chat_examples(reader->settings->chat, &conversation, &examples);
    if (status == OK && reader->paired && examples.count > 1)
        status = fail(ERROR_INPUT,
                      "the chat template rewrites the earlier turns of \"%s\", which so cannot be "
                      "scored as one text; --train-on last scores the last turn alone",
                      field);
    for (int64_t i = 0; i < examples.count && status == OK; i++) {
        if (i > 0)
            row_reader_end_document(reader)->split = true;
        status = row_reader_encode_marked(reader, &examples.items[i]);
    }
    reader->unwanted |= examples.count == 0;
    reader->omissions |= examples.omissions;
    examples_free(&examples);
    return status;
}

static void release(Builder *builder) {
    json_decref(builder->messages);
    json_decref(builder->tools);
    json_decref(builder->variables);
    free(builder->trained);
}

/* Preference data often has the whole conversation, question and all, in each answer's column. */
static Status check_asked_once(const Builder *builder, int64_t prompt_count) {
    const json_t *asked = json_array_get(builder->messages, (size_t)prompt_count - 1);
    if (builder->count == prompt_count || !asked || !has_role(asked, "user") ||
        has_role(json_array_get(builder->messages, (size_t)prompt_count), "assistant"))
        return OK;
    for (int64_t i = prompt_count; i < builder->count; i++)
        if (json_equal(json_array_get(builder->messages, (size_t)i), asked))
            return fail(
                ERROR_INPUT,
                "the completion repeats the prompt, so it is a whole conversation; read it "
                "alone, with: --column %s",
                row_mapping_quoted(builder->reader, builder->row, "messages", "completion").text);
    return OK;
}

/* A conversation that awaits an answer from another field is a prompt, with nothing to train on. */
static Status check_answered(const Builder *builder, const char *field) {
    const json_t *last = json_array_get(builder->messages, (size_t)builder->count - 1);
    if (!last || has_role(last, "assistant"))
        return OK;
    EACH_NAME (name, "completion", "chosen") {
        Value answer = row_peek(builder->reader, builder->row, *name);
        if (value_has_any(&answer))
            return fail(
                ERROR_INPUT,
                "\"%s\" is a prompt, whose answer is in \"%s\"; to train on that answer "
                "alone, give: --column %s --column %s",
                field, *name,
                row_mapping_quoted(builder->reader, builder->row, "prompt", field).text,
                row_mapping_quoted(builder->reader, builder->row, "completion", *name).text);
    }
    return OK;
}

Status chat_row_read(RowReader *reader, const Value *row, const char *prompt, const char *field) {
    Status status;
    Builder builder;
    TRY_OR_DONE(begin(reader, row, &builder));
    if (prompt)
        TRY_OR_DONE(add_string_or_messages(&builder, prompt, true));
    int64_t prompt_count = builder.count;
    TRY_OR_DONE(prompt ? add_string_or_messages(&builder, field, false)
                       : add_messages(&builder, field, false));
    if (!reader->settings->legacy)
        TRY_OR_DONE(prompt ? check_asked_once(&builder, prompt_count)
                           : check_answered(&builder, field));
    status = encode(&builder, field);
done:
    release(&builder);
    return status;
}

/* Each exchange is a pair of strings, and its answer is trained on, as in LLaMA-Factory. */
static Status add_history(Builder *builder) {
    json_t *history;
    Status status = row_json_field(builder->reader, builder->row, "history", &history);
    bool valid = !history || json_is_array(history);
    for (size_t i = 0; i < json_array_size(history) && valid; i++) {
        const json_t *pair = json_array_get(history, i);
        json_t *asked = json_array_get(pair, 0), *answer = json_array_get(pair, 1);
        valid = json_array_size(pair) == 2 && json_is_string(asked) && json_is_string(answer);
        if (valid) {
            add_plain(builder, "user", json_incref(asked));
            add_plain(builder, "assistant", json_incref(answer));
        }
    }
    json_decref(history);
    return valid ? status : fail(ERROR_INPUT, "\"history\" must be a list of pairs of strings");
}

static Status use_string(Builder *builder, const char *field, bool needed, Value *value) {
    *value = row_use(builder->reader, builder->row, field);
    if (value->kind == VALUE_STRING || (!needed && !value_is_given(value)))
        return OK;
    return fail(ERROR_INPUT, "the field \"%s\" is %s, not a string", field, value_described(value));
}

static Status add_instruction(Builder *builder) {
    Value instruction, input;
    TRY(use_string(builder, "input", false, &input));
    TRY(use_string(builder, "instruction", input.number == 0, &instruction));
    Text asked = {0};
    text_add(&asked, instruction.text, instruction.number);
    text_add(&asked, "\n", instruction.number > 0 && input.number > 0);
    text_add(&asked, input.text, input.number);
    add_plain(builder, "user", json_stringn_nocheck(asked.data, (size_t)asked.bytes));
    free(asked.data);
    return OK;
}

Status chat_row_read_alpaca(RowReader *reader, const Value *row) {
    Status status;
    Builder builder;
    TRY_OR_DONE(begin(reader, row, &builder));
    TRY_OR_DONE(add_history(&builder));
    TRY_OR_DONE(add_instruction(&builder));
    Value output;
    TRY_OR_DONE(use_string(&builder, "output", true, &output));
    add_plain(&builder, "assistant", value_to_json(&output, false));
    status = encode(&builder, "output");
done:
    release(&builder);
    return status;
}

static json_t *message_at(const Builder *builder, int64_t index) {
    return json_array_get(builder->messages, (size_t)index);
}

bool chat_row_awaits_answer(RowReader *reader, const Value *row, const char *field) {
    int used = reader->used_count;
    uint64_t effects = reader->batch->effects;
    Builder builder;
    bool awaits = begin(reader, row, &builder) == OK && add_messages(&builder, field, true) == OK &&
                  builder.count > 0 &&
                  !has_role(message_at(&builder, builder.count - 1), "assistant");
    release(&builder);
    reader->used_count = used;
    reader->batch->effects = effects;
    return awaits;
}

static Status add_prompt(Builder *builder, const char *field) {
    if (strcmp(field, "instruction") == 0) {
        TRY(add_history(builder));
        return add_instruction(builder);
    }
    return strcmp(field, "prompt") == 0 ? add_string_or_messages(builder, field, true)
                                        : add_messages(builder, field, true);
}

/* As TRL finds them. Each answer keeps one at least. */
static int64_t shared_messages(const Builder answers[PAIR_SIDES]) {
    int64_t shared = 0, most = min64(answers[0].count, answers[1].count) - 1;
    while (shared < most &&
           json_equal(message_at(&answers[0], shared), message_at(&answers[1], shared)))
        shared++;
    return shared;
}

/* Whether the answer's first `shared` messages have all of the prompt's, in order. */
static bool repeats_prompt(const Builder *prompt, const Builder *answer, int64_t shared) {
    int64_t found = 0;
    for (int64_t i = 0; i < shared && found < prompt->count; i++)
        found += json_equal(message_at(answer, i), message_at(prompt, found));
    return found == prompt->count;
}

/* An answer that begins with a question is a whole conversation. */
static Status check_follows(const Builder *prompt, const Builder *answer, int64_t shared,
                            const char *field) {
    if (answer->count == 0)
        return OK;
    bool begins_with_answer = has_role(message_at(answer, 0), "assistant");
    if (prompt->count + shared == 0)
        return fail(
            ERROR_INPUT,
            "the pair has no \"prompt\", and its answers do not begin with the same message");
    if (shared == 0 && !begins_with_answer &&
        has_role(message_at(prompt, prompt->count - 1), "user"))
        return fail(ERROR_INPUT,
                    "\"%s\" neither answers the prompt nor is a whole conversation that has it; "
                    "if the answers begin with their own prompt, remove that column",
                    field);
    return OK;
}

static void add_copies(Builder *builder, const Builder *from, int64_t in_prompt) {
    for (int64_t i = 0; i < from->count; i++)
        add(builder, json_copy(message_at(from, i)), from->trained[i], i < in_prompt);
}

/* The first `shared` of the answer's messages belong to the prompt too. */
static Status encode_side(const Builder *prompt, const Builder *answer, int64_t shared, int side) {
    RowReader *reader = answer->reader;
    int64_t start = reader->batch->ids.count;
    Status status;
    Builder whole;
    TRY_OR_DONE(begin(reader, answer->row, &whole));
    TRY_OR_DONE(check_follows(prompt, answer, shared, pair_field(side)));
    add_copies(&whole, prompt, prompt->count);
    add_copies(&whole, answer, shared);
    TRY_OR_DONE(encode(&whole, pair_field(side)));
    status = row_reader_end_side(reader, side, start);
done:
    release(&whole);
    return status;
}

Status chat_row_read_pair(RowReader *reader, const Value *row, const char *prompt) {
    Status status;
    Builder asked = {0}, answers[PAIR_SIDES] = {0};
    reader->paired = true;
    TRY_OR_DONE(begin(reader, row, &asked));
    if (prompt)
        TRY_OR_DONE(add_prompt(&asked, prompt));
    for (int side = 0; side < PAIR_SIDES; side++) {
        TRY_OR_DONE(begin(reader, row, &answers[side]));
        TRY_OR_DONE(add_string_or_messages(&answers[side], pair_field(side), false));
    }
    int64_t shared = shared_messages(answers);
    if (repeats_prompt(&asked, answers, shared))
        asked.count = 0;
    else
        shared = 0;
    for (int side = 0; side < PAIR_SIDES; side++)
        TRY_OR_DONE(encode_side(&asked, &answers[side], shared, side));
done:
    release(&asked);
    for (int side = 0; side < PAIR_SIDES; side++)
        release(&answers[side]);
    return status;
}
