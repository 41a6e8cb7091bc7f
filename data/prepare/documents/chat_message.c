#include "data/prepare/documents/chat_message.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "data/corpus/json/field_names.h"
#include "data/prepare/documents/chat_tools.h"
#include "data/prepare/documents/row_fields.h"

#define CALL_ROLE "function_call"
#define REASONING_KEYS "reasoning_content", "reasoning", "thinking"

static const struct {
    const char *given, *role;
} roles[] = {
    {"system", "system"},
    {"developer", "developer"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"chatgpt", "assistant"},
    {"model", "assistant"},
    {CALL_ROLE, "assistant"},
    {"tool", "tool"},
    {"function", "tool"},
    {"observation", "tool"},
    {"function_response", "tool"},
    {"ipython", "tool"},
};

/* Whether the template has the word as an attribute or a string. */
static bool template_names(const RowReader *reader, const char *word) {
    const char *text = reader->settings->template_text;
    for (const char *at = text; *word && (at = strstr(at, word)); at++) {
        char after = at[strlen(word)];
        if (at > text && strchr(".'\"", at[-1]) && after != '_' && !isalnum((unsigned char)after))
            return true;
    }
    return false;
}

static Status read_role(const char *given, const char **role) {
    for (int i = 0; i < COUNT_OF(roles); i++)
        if (strcasecmp(given, roles[i].given) == 0) {
            *role = roles[i].role;
            return OK;
        }
    return fail(ERROR_INPUT,
                "the role \"%.40s\" is not system, developer, user, assistant or tool; rename it",
                given);
}

/* In the order in which a template lays them out. */
typedef enum { PART_REASONING, PART_TEXT, PART_CALL } PartKind;

typedef struct {
    RowReader *reader;
    const json_t *tools;
    json_t *calls;
    Text reasoning, text;
    PartKind latest;
} Parts;

static Status read_part_kind(const char *type, PartKind *kind) {
    if (!type || name_is_among(type, NAMES("text", "input_text", "output_text")))
        *kind = PART_TEXT;
    else if (name_is_among(type, NAMES("reasoning", "thinking")))
        *kind = PART_REASONING;
    else if (strcmp(type, "tool_call") == 0)
        *kind = PART_CALL;
    else
        return fail(ERROR_INPUT,
                    "a part of the type \"%.40s\" is not supported; only text, reasoning and "
                    "tool_call are",
                    type);
    return OK;
}

static Status add_part(json_t *part, Parts *parts) {
    const char *type = json_string_value(json_object_get(part, "type"));
    PartKind kind = PART_TEXT;
    TRY(read_part_kind(type, &kind));
    json_t *value = json_is_string(part) ? part : NULL;
    EACH_NAME (key, "text", "value", type)
        value = value ? value : row_json_get(part, *key);
    if (kind == PART_CALL && !value)
        return fail(ERROR_INPUT, "a tool_call part has no \"value\"");
    if (kind != PART_CALL && !json_is_string(value))
        return fail(ERROR_INPUT, "a part's \"text\" is %s, not a string",
                    row_json_described(value));
    if (json_is_string(value) && json_string_length(value) == 0)
        return OK;
    if (kind < parts->latest)
        return fail(ERROR_INPUT, "a message has its reasoning, then its text, then its calls; "
                                 "begin another message with this part");
    parts->latest = kind;
    if (kind == PART_CALL)
        return chat_tools_add_calls(parts->reader, value, parts->tools, parts->calls);
    text_add(kind == PART_TEXT ? &parts->text : &parts->reasoning, json_string_value(value),
             (int64_t)json_string_length(value));
    return OK;
}

static void set_text(json_t *message, const char *key, const Text *text) {
    json_object_set_new(message, key, json_stringn_nocheck(text->data, (size_t)text->bytes));
}

static Status join_parts(const json_t *content, Parts parts, json_t *message) {
    Status status = OK;
    text_add(&parts.text, "", 0);
    for (size_t i = 0; i < json_array_size(content) && status == OK; i++)
        status = error_context(add_part(json_array_get(content, i), &parts), "content[%zu]", i);
    set_text(message, "content", &parts.text);
    if (parts.reasoning.bytes > 0)
        set_text(message, "reasoning_content", &parts.reasoning);
    free(parts.text.data);
    free(parts.reasoning.data);
    return status;
}

static Status check_reasoning_parts(const json_t *given, const char *role) {
    if (strcmp(role, "assistant") != 0)
        return fail(ERROR_INPUT, "only the assistant can have reasoning");
    EACH_NAME (key, REASONING_KEYS)
        if (row_json_get(given, *key))
            return fail(ERROR_INPUT, "it has reasoning both in parts and in \"%s\"; keep one",
                        *key);
    return OK;
}

/* Only a message that calls a tool may have no content. */
static Status read_content(const char *key, json_t *content, bool calls, json_t *message) {
    if (calls && (!content || row_json_is_filled(content) || json_is_null(content)))
        content = content ? json_null() : NULL;
    else if (!json_is_string(content))
        return fail(ERROR_INPUT, "\"%s\" is %s, not a string or a list of text parts", key,
                    row_json_described(content));
    if (content)
        json_object_set(message, "content", content);
    return OK;
}

static bool has_any(const json_t *value) {
    return json_is_object(value) || json_is_true(value) || json_array_size(value) > 0 ||
           json_string_length(value) > 0 || json_number_value(value) != 0;
}

/* The names are OpenAI's and Mistral's, axolotl's, LLaMA-Factory's, ms-swift's and torchtune's. */
static bool is_weight(const char *key) {
    return name_is_among(key, NAMES("weight", "loss_weight", "loss_scale", "loss", "loss_mask",
                                    "step_loss_mask", "train", "training", "trainable", "masked"));
}

static Status apply_weight(const char *key, const json_t *value, Trained *trained) {
    double number = json_is_true(value) ? 1 : json_number_value(value);
    if (!(json_is_boolean(value) || json_is_number(value)) || (number != 0 && number != 1))
        return refuse_weight(key);
    bool trains = (number == 1) != (strcmp(key, "masked") == 0);
    *trained = trains && *trained != TRAINED_NEVER ? TRAINED_ALWAYS : TRAINED_NEVER;
    return OK;
}

static Status read_other(RowReader *reader, const char *key, json_t *value, json_t *message) {
    if (name_is_among(key, NAMES("train_detail", "training_detail", "mask")) && has_any(value))
        return fail(ERROR_INPUT,
                    "\"%s\" is not supported; give the message a \"weight\" of 0 or 1, or give "
                    "rows of input_ids and labels",
                    key);
    bool is_bare = reader->settings->bare_messages;
    bool is_read = !is_bare && (template_names(reader, key) ||
                                name_is_among(key, NAMES(REASONING_KEYS, "tool_call_id")));
    if (is_read)
        TRY(error_context(row_json_settle(value), "%.40s", key));
    else
        unused_fields_add(&reader->batch->unused, path_format("%.30s (of messages)", key).text);
    if (!is_bare)
        json_object_set_nocheck(message, key, value);
    return OK;
}

static Status read_others(RowReader *reader, json_t *given, const char *const *known,
                          json_t *message, Trained *trained) {
    Trained said = TRAINED_BY_RULE;
    const char *key;
    json_t *value;
    json_object_foreach(given, key, value) {
        if (row_json_get(given, key) && !name_is_among(key, known))
            TRY(is_weight(key) ? apply_weight(key, value, &said)
                               : read_other(reader, key, value, message));
    }
    *trained = said == TRAINED_BY_RULE ? *trained : said;
    return OK;
}

static Status read_calls(RowReader *reader, const json_t *given, const json_t *tools,
                         json_t *calls) {
    EACH_NAME (key, "tool_calls", "function_call")
        TRY(error_context(chat_tools_add_calls(reader, row_json_get(given, *key), tools, calls),
                          "%s", *key));
    return OK;
}

Status chat_message_read(RowReader *reader, json_t *given, const json_t *tools, json_t *message,
                         Trained *trained) {
    bool is_from = !row_json_get(given, "role") && row_json_get(given, "from");
    bool is_value = !row_json_get(given, "content") && (is_from || row_json_get(given, "value"));
    const char *role_key = is_from ? "from" : "role", *content_key = is_value ? "value" : "content";
    const char *speaker = json_string_value(json_object_get(given, role_key)), *role;
    json_t *content = json_object_get(given, content_key);
    if (!speaker)
        return fail(ERROR_INPUT,
                    "\"%s\" is %s; a message has a role and a content, or a from and a value",
                    role_key, row_json_described(json_object_get(given, role_key)));
    TRY(read_role(speaker, &role));
    json_object_set_new(message, "role", json_string(role));

    Status status;
    json_t *calls = json_array();
    TRY_OR_DONE(read_calls(reader, given, tools, calls));
    if (strcasecmp(speaker, CALL_ROLE) == 0) {
        TRY_OR_DONE(error_context(
            chat_tools_add_calls(reader, row_json_get(given, content_key), tools, calls), "%s",
            content_key));
        content = NULL;
    }
    if (json_is_array(content))
        TRY_OR_DONE(join_parts(content, (Parts){reader, tools, .calls = calls}, message));
    if (json_object_get(message, "reasoning_content"))
        TRY_OR_DONE(check_reasoning_parts(given, role));
    bool has_calls = json_array_size(calls) > 0;
    if (has_calls && strcmp(role, "assistant") != 0)
        TRY_OR_DONE(fail(ERROR_INPUT, "only the assistant can call a tool"));
    if (!json_is_array(content))
        TRY_OR_DONE(read_content(content_key, content, has_calls, message));
    if (has_calls)
        json_object_set(message, "tool_calls", calls);
    if (!reader->settings->legacy)
        status =
            read_others(reader, given, NAMES(role_key, content_key, "tool_calls", "function_call"),
                        message, trained);
done:
    json_decref(calls);
    return status;
}
