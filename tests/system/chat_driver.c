/* chat_driver jinja < {"variables": {...}, "templates": [...]}
 * chat_driver chats TOKENIZER < {"conversations": [...], "templates": [...]}
 *
 * Prints a line of JSON for each template, or its "error". For the first that is its "text" and its
 * "spans", each a start, an end and the variable that it came from. For the second the templates
 * are files; the line has the tokens that are "stops", and "results": for each conversation a
 * message, or its examples, each a "text" with its "marks". */
#include <stdlib.h>

#include "data/chat/chat.h"
#include "data/chat/jinja/jinja.h"

/* 2024-02-09, a Friday. */
static const ChatDate date = {2024, 2, 9};
enum { DATE_SECONDS = 1707436800 };

static json_t *described(const Rendering *rendering, const List *variables) {
    const String *text = &rendering->text;
    json_t *spans = json_array();
    for (int64_t i = 0; i < text->span_count; i++) {
        Span span = text->spans[i];
        json_array_append_new(spans,
                              json_pack("[I, I, s]", span.start, span.end,
                                        variables->items[2 * (span.origin - 1)].string->data));
    }
    return json_pack("{s:s%, s:o}", "text", text->data, (size_t)text->bytes, "spans", spans);
}

static Status render(const json_t *template, json_t *given, json_t **result) {
    Status status;
    Heap heap = heap_with_limits(INT64_MAX, INT64_MAX);
    Jinja *jinja;
    Rendering rendering = {0};
    List variables = {0};
    const char *name;
    json_t *value;
    json_object_foreach(given, name, value)
        dict_set(&heap, &variables, object_text(&heap, name),
                 object_from_json(&heap, value, (int32_t)variables.count / 2 + 1));
    TRY_OR_DONE(
        jinja_parse(json_string_value(template), (int64_t)json_string_length(template), &jinja));
    TRY_OR_DONE(jinja_render(jinja, &(JinjaInput){&variables, .now = DATE_SECONDS}, &rendering));
    *result = described(&rendering, &variables);
done:
    heap_free(&rendering.heap);
    jinja_free(jinja);
    heap_free(&heap);
    return status;
}

static json_t *examples_of(const Chat *chat, const json_t *row) {
    Conversation conversation = {.messages = json_object_get(row, "messages"),
                                 .tools = json_object_get(row, "tools"),
                                 .variables = json_object_get(row, "chat_template_kwargs")};
    Examples examples = {0};
    json_t *result = chat_examples(chat, &conversation, &examples) == OK
                         ? json_array()
                         : json_text(error_message());
    for (int64_t i = 0; i < examples.count; i++) {
        const Marked *example = &examples.items[i];
        json_t *marks = json_array();
        for (int64_t j = 0; j < example->mark_count; j++)
            json_array_append_new(marks, json_integer(example->marks[j]));
        json_array_append_new(result, json_pack("{s:s%, s:o, s:b}", "text", example->text.data,
                                                (size_t)example->text.bytes, "marks", marks,
                                                "warned", examples.omissions != 0));
    }
    examples_free(&examples);
    return result;
}

static Status lay_out(const Tokenizer *tokenizer, const TokenizerFiles *files,
                      const json_t *template, const json_t *rows, json_t **result) {
    Chat *chat;
    TRY(chat_open(tokenizer, files, &(ChatSettings){json_string_value(template), .date = date},
                  &chat));
    json_t *stops = json_array(), *results = json_array();
    for (int64_t i = 0; i < chat_stops(chat)->count; i++)
        json_array_append_new(stops,
                              json_string(tokenizer_token(tokenizer, chat_stops(chat)->items[i])));
    for (size_t i = 0; i < json_array_size(rows); i++)
        json_array_append_new(results, examples_of(chat, json_array_get(rows, i)));
    *result = json_pack("{s:o, s:o}", "stops", stops, "results", results);
    chat_close(chat);
    return OK;
}

int main(int count, char **arguments) {
    TokenizerFiles files = {0};
    Tokenizer *tokenizer = NULL;
    json_t *request = json_loadf(stdin, JSON_ALLOW_NUL, NULL);
    if (!request || (count > 2 && tokenizer_load(arguments[2], &files, &tokenizer) != OK))
        abort();
    const json_t *templates = json_object_get(request, "templates");
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *template = json_array_get(templates, i);
        json_t *result = NULL;
        Status status = tokenizer
                            ? lay_out(tokenizer, &files, template,
                                      json_object_get(request, "conversations"), &result)
                            : render(template, json_object_get(request, "variables"), &result);
        if (status != OK)
            result = json_pack("{s:o}", "error", json_text(error_message()));
        /* Jansson refuses a text that is not UTF-8. */
        if (json_dumpf(result, stdout, JSON_ENSURE_ASCII) != 0)
            abort();
        putchar('\n');
        json_decref(result);
    }
    json_decref(request);
    tokenizer_close(tokenizer);
    tokenizer_files_free(&files);
    return 0;
}
