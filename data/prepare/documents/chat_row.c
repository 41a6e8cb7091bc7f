#include "data/prepare/documents/chat_row.h"

#include <stdlib.h>

#include "data/chat/layout.h"
#include "data/prepare/documents/row_fields.h"

#define OWN_TEMPLATE "give rows of input_ids and labels, made with apply_chat_template()"

typedef struct {
    RowReader *reader;
    Turn *messages;
    int64_t count;
    int64_t answers, trained; /* the assistant's in the field that trains, and all that are */
    const char *field;
    int64_t first; /* of that field's messages */
    bool trains;
} Turns;

/* `message` is NULL for a bare string. */
static Status add(Turns *conversation, Speaker speaker, const Value *content,
                  const Value *message) {
    bool trained = conversation->trains && speaker == SPEAKER_ASSISTANT;
    conversation->answers += trained;
    if (message)
        TRY(turn_fields_apply(conversation->reader, message, &trained));
    APPEND(conversation->messages, conversation->count) =
        (Turn){speaker, content->text, content->number, trained};
    conversation->trained += trained;
    return OK;
}

static bool has_any(const Value *object, const char *field) {
    Value value = value_field(object, field);
    return value_has_any(&value);
}

static Status read_message(Turns *conversation, const Value *message) {
    Value role = value_field(message, "role"), content = value_field(message, "content");
    if (has_any(message, "tool_calls") || has_any(message, "function_call"))
        return fail(ERROR_INPUT, "tool calls are not supported; " OWN_TEMPLATE);
    if (role.kind != VALUE_STRING || content.kind != VALUE_STRING)
        return fail(ERROR_INPUT, "\"%s\" is %s; a message has a role and a content, both strings",
                    role.kind != VALUE_STRING ? "role" : "content",
                    value_described(role.kind != VALUE_STRING ? &role : &content));
    for (int speaker = 0; speaker < SPEAKER_COUNT; speaker++)
        if (strcmp(role.text, chat_roles[speaker]) == 0)
            return add(conversation, (Speaker)speaker, &content, message);
    return fail(ERROR_INPUT,
                "the role \"%.40s\" is not system, user or assistant; rename it, or " OWN_TEMPLATE,
                role.text);
}

static Status add_message(void *context, const Value *message) {
    Turns *conversation = context;
    long long place = conversation->count - conversation->first;
    return error_context(read_message(conversation, message), "%s[%lld]", conversation->field,
                         place);
}

/* A string is one message from `speaker`, unless that is SPEAKER_COUNT. */
static Status add_field(Turns *conversation, const Value *row, const char *field, Speaker speaker) {
    Value value = row_use(conversation->reader, row, field);
    conversation->field = field;
    conversation->first = conversation->count;
    conversation->trains = speaker != SPEAKER_USER;
    if (value.kind == VALUE_LIST)
        return value_each(&value, add_message, conversation);
    if (value.kind != VALUE_STRING || speaker == SPEAKER_COUNT)
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not %sa list of messages", field,
                    value_described(&value), speaker == SPEAKER_COUNT ? "" : "a string or ");
    return add(conversation, speaker, &value, NULL);
}

/* The row's own system prompt goes first, unless the messages already begin with it. */
static Status add_system_prompt(Turns *conversation, const Value *row) {
    Value prompt;
    TRY(row_system_prompt(conversation->reader, row, &prompt));
    if (!prompt.kind)
        return OK;
    if (conversation->messages[0].speaker != SPEAKER_SYSTEM) {
        APPEND(conversation->messages, conversation->count) = (Turn){0};
        memmove(conversation->messages + 1, conversation->messages,
                (size_t)(conversation->count - 1) * sizeof(Turn));
    } else if (conversation->messages[0].bytes > 0 &&
               strcmp(conversation->messages[0].text, prompt.text) != 0) {
        return fail(ERROR_INPUT, "the row's system prompt differs from the system message that "
                                 "its conversation begins with; keep one");
    }
    Turn *first = conversation->messages;
    *first = (Turn){SPEAKER_SYSTEM, prompt.text, prompt.number,
                    first->speaker == SPEAKER_SYSTEM && first->trained};
    return OK;
}

static Status encode(RowReader *reader, const Turns *turns) {
    json_t *messages = json_array();
    Trained *trained = NEW(Trained, turns->count);
    for (int64_t i = 0; i < turns->count; i++) {
        const Turn *turn = &turns->messages[i];
        json_array_append_new(messages,
                              json_pack("{s:s, s:o}", "role", chat_roles[turn->speaker], "content",
                                        json_stringn_nocheck(turn->text, (size_t)turn->bytes)));
        trained[i] = turn->trained ? TRAINED_ALWAYS : TRAINED_NEVER;
    }
    Examples examples = {0};
    Status status =
        chat_examples(reader->settings->chat,
                      &(Conversation){.messages = messages, .trained = trained}, &examples);
    for (int64_t i = 0; i < examples.count && status == OK; i++)
        status = row_reader_encode_marked(reader, &examples.items[i]);
    examples_free(&examples);
    json_decref(messages);
    free(trained);
    return status;
}

Status chat_row_read(RowReader *reader, const Value *row, const char *prompt, const char *field) {
    Status status;
    Turns conversation = {.reader = reader};
    reader->kind = DOCUMENT_CHAT;
    if (has_any(row, "tools"))
        return fail(ERROR_INPUT, "tools are not supported; " OWN_TEMPLATE);
    if (prompt)
        TRY_OR_DONE(add_field(&conversation, row, prompt, SPEAKER_USER));
    TRY_OR_DONE(add_field(&conversation, row, field, prompt ? SPEAKER_ASSISTANT : SPEAKER_COUNT));
    if (conversation.answers + conversation.trained == 0)
        TRY_OR_DONE(
            fail(ERROR_INPUT, "\"%s\" has no message from the assistant to train on", field));
    TRY_OR_DONE(add_system_prompt(&conversation, row));
    reader->unwanted = conversation.trained == 0;
    reader->fatal = reader->settings->chat_failure->status != OK;
    TRY_OR_DONE(failure_raise(reader->settings->chat_failure));
    status = encode(reader, &conversation);
done:
    free(conversation.messages);
    return status;
}
