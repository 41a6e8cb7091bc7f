#include "data/chat/dialogue.h"

#include <stdlib.h>

#include "base/path.h"
#include "base/unicode.h"
#include "data/chat/jinja/values/printing.h"

const char *const reasoning_keys[REASONING_KEY_COUNT] = {"reasoning_content", "thinking",
                                                         "reasoning"};

bool dialogue_owns_variable(const char *name) {
    return strcmp(name, "messages") == 0 || strcmp(name, "tools") == 0 ||
           strcmp(name, "add_generation_prompt") == 0;
}

static int64_t bytes_in(const json_t *value) {
    int64_t bytes = (int64_t)(sizeof(Object) + json_string_length(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        bytes += bytes_in(json_array_get(value, i));
    json_t *object = (json_t *)value;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        bytes += bytes_in(json_object_iter_value(at));
    return bytes;
}

static void put(Dialogue *dialogue, List *dict, const char *key, Object value) {
    list_add(&dialogue->heap, dict, object_text(&dialogue->heap, key));
    list_add(&dialogue->heap, dict, value);
}

static Object untraced(Dialogue *dialogue, const json_t *value) {
    return object_from_json(&dialogue->heap, value, ORIGIN_TEMPLATE);
}

/* A part of the message in hand, or a tool. */
static Object traced(Dialogue *dialogue, const json_t *value, PartKind kind, int64_t index) {
    Object object = object_from_json(&dialogue->heap, value, (int32_t)dialogue->part_count + 1);
    Part part = {kind, kind == PART_TOOL ? NO_MESSAGE : dialogue->messages.count, index,
                 .bytes = object_is_true(object)};
    if (object.kind == KIND_STRING && kind <= PART_REASONING) {
        part.text = object.string;
        part.bytes = part.text->bytes;
        utf8_trim(part.text->data, &part.bytes);
    }
    APPEND(dialogue->parts, dialogue->part_count) = part;
    return object;
}

static Status convert_arguments(Dialogue *dialogue, const json_t *value, int64_t index,
                                Object *arguments) {
    *arguments = traced(dialogue, value, PART_ARGUMENTS, index);
    if (!dialogue->template->dialect.wants_json_arguments || json_is_string(value))
        return OK;
    Builder text = {.heap = &dialogue->heap};
    TRY(print_json(&text, *arguments, &(JsonStyle){0}));
    *arguments = object_string(&dialogue->heap, text.data, text.bytes, arguments->origin);
    return OK;
}

/* The name and the arguments are in the call's "function", or in the call itself. */
static Status convert_call(Dialogue *dialogue, json_t *call, int64_t index, Object *converted) {
    const char *key;
    json_t *value;
    if (!json_is_object(call))
        return fail(ERROR_INPUT, "tool_calls[%lld] is not an object", (long long)index);
    *converted = object_container(&dialogue->heap, KIND_DICT);
    json_object_foreach(call, key, value) {
        Object member;
        if (strcmp(key, "function") == 0)
            TRY(convert_call(dialogue, value, index, &member));
        else if (strcmp(key, "arguments") == 0)
            TRY(convert_arguments(dialogue, value, index, &member));
        else
            member = strcmp(key, "name") == 0 ? traced(dialogue, value, PART_CALL, index)
                                              : untraced(dialogue, value);
        put(dialogue, converted->list, key, member);
    }
    return OK;
}

static Status put_calls(Dialogue *dialogue, const json_t *calls, List *message) {
    if (!json_is_array(calls))
        return fail(ERROR_INPUT, "tool_calls is not a list");
    Object list = object_container(&dialogue->heap, KIND_LIST);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        Object call;
        TRY(convert_call(dialogue, json_array_get(calls, i), (int64_t)i, &call));
        list_add(&dialogue->heap, list.list, call);
    }
    if (list.list->count > 0)
        put(dialogue, message, "tool_calls", list);
    return OK;
}

/* The message's own way, unless the template fails on it and not on another. */
static Blank choose_blank(const Dialect *dialect, const json_t *content) {
    Blank own = !content ? BLANK_MISSING : json_is_null(content) ? BLANK_NULL : BLANK_EMPTY;
    for (Blank other = 0; other < BLANK_COUNT && dialect->fails_on[own]; other++)
        if (!dialect->fails_on[other])
            return other;
    return own;
}

static void put_content(Dialogue *dialogue, const json_t *content, List *message) {
    Heap *heap = &dialogue->heap;
    const Dialect *dialect = &dialogue->template->dialect;
    bool is_given = content && !json_is_null(content);
    Object text = is_given ? traced(dialogue, content, PART_CONTENT, 0) : object_text(heap, "");
    if (text.kind == KIND_STRING && text.string->bytes == 0 &&
        dialogue_has_calls(dialogue, dialogue->messages.count)) {
        Blank blank = choose_blank(dialect, content);
        if (blank == BLANK_MISSING)
            return;
        text = blank == BLANK_NULL ? OBJECT_NONE : text;
    }
    if (dialect->wants_parts && text.kind == KIND_STRING) {
        Object part = object_container(heap, KIND_DICT);
        put(dialogue, part.list, "type", object_text(heap, "text"));
        put(dialogue, part.list, "text", text);
        text = object_container(heap, KIND_LIST);
        list_add(heap, text.list, part);
    }
    put(dialogue, message, "content", text);
}

static bool is_reasoning_key(const char *key) {
    for (int i = 0; i < REASONING_KEY_COUNT; i++)
        if (strcmp(key, reasoning_keys[i]) == 0)
            return true;
    return false;
}

/* Some data sets give the reasoning under several keys, to suit any template. */
static Status put_reasoning(Dialogue *dialogue, const json_t *given, List *message) {
    const json_t *text = NULL;
    const char *wanted = dialogue->template->dialect.reasoning_key, *first = NULL;
    for (int i = 0; i < REASONING_KEY_COUNT; i++) {
        const json_t *own = json_object_get(given, reasoning_keys[i]);
        if (json_string_length(own) > 0 && json_string_length(text) > 0 && !json_equal(own, text))
            return fail(ERROR_INPUT, "its %s and its %s differ; keep one", first,
                        reasoning_keys[i]);
        if (json_is_string(own) && (!text || json_string_length(own) > json_string_length(text))) {
            text = own;
            first = reasoning_keys[i];
        }
    }
    if (text)
        put(dialogue, message, wanted ? wanted : first, traced(dialogue, text, PART_REASONING, 0));
    return OK;
}

/* A table gives every message every key, with null where it has no value. Templates ask whether a
 * key is there, so those are left out. */
static Status add_message(Dialogue *dialogue, json_t *given) {
    const char *key, *role = dialogue_role(dialogue, dialogue->messages.count);
    json_t *value;
    if (!role)
        return fail(ERROR_INPUT, "it has no role");
    if (dialogue->template->dialect.lacks_developer && strcmp(role, "developer") == 0)
        role = "system";
    Object message = object_container(&dialogue->heap, KIND_DICT);
    put(dialogue, message.list, "role", object_text(&dialogue->heap, role));
    put_content(dialogue, json_object_get(given, "content"), message.list);
    TRY(put_reasoning(dialogue, given, message.list));
    json_object_foreach(given, key, value) {
        if (json_is_null(value) || strcmp(key, "role") == 0 || strcmp(key, "content") == 0 ||
            (json_is_string(value) && is_reasoning_key(key)))
            continue;
        if (strcmp(key, "tool_calls") == 0)
            TRY(put_calls(dialogue, value, message.list));
        else
            put(dialogue, message.list, key, untraced(dialogue, value));
    }
    list_add(&dialogue->heap, &dialogue->messages, message);
    return heap_check(&dialogue->heap);
}

/* Of two with one name, the first counts. */
static Status add_variables(Dialogue *dialogue) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)dialogue->conversation->variables, key, value) {
        if (dialogue_owns_variable(key))
            return fail(ERROR_INPUT, "a row cannot set the template's variable %s", key);
        if (!json_is_null(value) && !jinja_reads(dialogue->template->jinja, key))
            return fail(ERROR_INPUT,
                        "the row gives the variable %.60s, which the chat template never reads; "
                        "take it out, or give another --chat-template",
                        key);
        put(dialogue, &dialogue->variables, key, untraced(dialogue, value));
    }
    json_object_foreach((json_t *)dialogue->template->variables, key, value)
        put(dialogue, &dialogue->variables, key, untraced(dialogue, value));
    put(dialogue, &dialogue->variables, "documents", OBJECT_NONE);
    return heap_check(&dialogue->heap);
}

/* The places of the two values that change from one rendering to the next. */
enum { MESSAGES_PLACE = 1, PROMPTS_PLACE = 3 };

Status dialogue_make(const ChatTemplate *template, const Conversation *conversation,
                     Dialogue *dialogue) {
    *dialogue =
        (Dialogue){.template = template,
                   .conversation = conversation,
                   .count = (int64_t)json_array_size(conversation->messages),
                   .heap = heap_with_limits(INT64_MAX, INT64_MAX),
                   .bytes = bytes_in(conversation->messages) + bytes_in(conversation->tools) +
                            bytes_in(conversation->variables)};
    Object tools = conversation->tools ? object_container(&dialogue->heap, KIND_LIST) : OBJECT_NONE;
    for (size_t i = 0; conversation->tools && i < json_array_size(conversation->tools); i++)
        list_add(&dialogue->heap, tools.list,
                 traced(dialogue, json_array_get(conversation->tools, i), PART_TOOL, (int64_t)i));
    put(dialogue, &dialogue->variables, "messages", object_container(&dialogue->heap, KIND_LIST));
    put(dialogue, &dialogue->variables, "add_generation_prompt", object_boolean(false));
    put(dialogue, &dialogue->variables, "tools", tools);
    for (int64_t i = 0; i < dialogue->count; i++)
        TRY(error_context(add_message(dialogue, json_array_get(conversation->messages, (size_t)i)),
                          "messages[%lld]", (long long)i));
    return add_variables(dialogue);
}

void dialogue_free(Dialogue *dialogue) {
    heap_free(&dialogue->heap);
    free(dialogue->parts);
    *dialogue = (Dialogue){0};
}

static const json_t *field_of(const Dialogue *dialogue, int64_t message, const char *key) {
    return json_object_get(json_array_get(dialogue->conversation->messages, (size_t)message), key);
}

const char *dialogue_role(const Dialogue *dialogue, int64_t message) {
    return json_string_value(field_of(dialogue, message, "role"));
}

bool dialogue_is_answer(const Dialogue *dialogue, int64_t message) {
    return strcmp(dialogue_role(dialogue, message), "assistant") == 0;
}

bool dialogue_has_calls(const Dialogue *dialogue, int64_t message) {
    return json_array_size(field_of(dialogue, message, "tool_calls")) > 0;
}

Status dialogue_render(Dialogue *dialogue, int64_t count, bool prompts, Rendering *rendering) {
    *dialogue->variables.items[MESSAGES_PLACE].list =
        (List){.items = dialogue->messages.items, .count = count};
    dialogue->variables.items[PROMPTS_PLACE] = object_boolean(prompts);
    JinjaInput input = {&dialogue->variables, dialogue->bytes, dialogue->template->now};
    Status status = jinja_render(dialogue->template->jinja, &input, rendering);
    for (int64_t i = 0; status != OK && dialogue->template->dialect.lacks_calls && i < count; i++)
        if (dialogue_has_calls(dialogue, i))
            return fail(status,
                        "the chat template has no place for the tool_calls of messages[%lld]; take "
                        "them out of the data, or give a --chat-template that knows tools. It "
                        "failed with: %s",
                        (long long)i, path_format("%s", error_message()).text);
    return error_context(status, "the chat template");
}
