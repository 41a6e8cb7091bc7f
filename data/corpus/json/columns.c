#include "data/corpus/json/columns.h"

#include <string.h>
#include <strings.h>

#include "data/corpus/json/field_names.h"

static const char *known_field(const char *text, size_t bytes) {
    const char *const *lists[] = {row_fields, row_companions};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        for (const char *const *name = lists[i]; *name; name++)
            if (strlen(*name) == bytes && strncmp(*name, text, bytes) == 0)
                return *name;
    return NULL;
}

static Status add_mapping(const char *text, Columns *columns) {
    const char *equals = strchr(text, '=');
    if (!equals || !equals[1])
        return fail(ERROR_INPUT, "it must be FIELD=COLUMN, such as prompt=question");
    const char *field = known_field(text, (size_t)(equals - text)), *column = equals + 1;
    if (!field && known_field(column, strlen(column)))
        return fail(
            ERROR_INPUT, "the field comes first: --column %s",
            shell_quoted(path_format("%s=%.*s", column, (int)(equals - text), text).text).text);
    if (!field)
        return fail(
            ERROR_INPUT,
            "there is no field \"%.*s\"; the usual ones are text, messages, prompt, "
            "completion, chosen, rejected, instruction, input, output, system, tools and input_ids",
            (int)(equals - text), text);
    for (int i = 0; i < columns->count; i++)
        if (columns->fields[i] == field)
            return fail(ERROR_INPUT, "the field already has the column \"%s\"",
                        columns->columns[i]);
    if (columns->count == MAX_MAPPINGS)
        return fail(ERROR_INPUT, "at most %d columns can be mapped", MAX_MAPPINGS);
    columns->fields[columns->count] = field;
    columns->columns[columns->count++] = column;
    return OK;
}

Status columns_parse(const char *content, const Names *mappings, Columns *columns) {
    *columns = (Columns){.content = content};
    for (int i = 0; i < mappings->count; i++)
        TRY(error_context(add_mapping(mappings->items[i], columns), "--column %s",
                          mappings->items[i]));
    return OK;
}

int columns_mapping(const Columns *columns, const Value *row, const char *field) {
    for (int i = 0; i < columns->count; i++)
        if (strcmp(columns->fields[i], field) == 0)
            return value_field(row, columns->columns[i]).kind ? i : -1;
    return -1;
}

const char *columns_field_of(const Columns *columns, const char *column) {
    for (int i = 0; i < columns->count; i++)
        if (strcmp(columns->columns[i], column) == 0)
            return columns->fields[i];
    return column;
}

Value columns_get(const Columns *columns, const Value *row, const char *field) {
    int mapping = columns_mapping(columns, row, field);
    if (mapping >= 0)
        return value_field(row, columns->columns[mapping]);
    return columns_field_of(columns, field) == field ? value_field(row, field) : (Value){0};
}

void columns_list_content(const Columns *columns, Names *names) {
    if (columns->content)
        names_add(names, columns->content);
    for (const char *const *name = row_fields; !columns->content && *name; name++)
        names_add(names, *name);
    for (int i = 0; !columns->content && i < columns->count; i++)
        if (name_is_among(columns->fields[i], row_fields))
            names_add(names, columns->columns[i]);
}

static const char *usual_one(const Names *texts, const char *const *usual) {
    for (; *usual; usual++)
        for (int i = 0; i < texts->count; i++)
            if (strcasecmp(texts->items[i], *usual) == 0)
                return texts->items[i];
    return NULL;
}

static const char *first_other(const Names *texts, const char *taken) {
    for (int i = 0; i < texts->count; i++)
        if (texts->items[i] != taken && strcasecmp(texts->items[i], "id") != 0)
            return texts->items[i];
    return NULL;
}

/* With a space before it. A column that has its field's name needs none. */
static Path flag(const char *field, const char *column) {
    if (strcmp(field, column) == 0)
        return (Path){""};
    return path_format(" --column %s",
                       shell_quoted(path_format("%s=%.60s", field, column).text).text);
}

static bool has(const Names *names, const char *name) {
    for (int i = 0; i < names->count; i++)
        if (strcmp(names->items[i], name) == 0)
            return true;
    return false;
}

Path columns_advice(const Names *texts, const Names *chats) {
    const char *const *prompts =
        NAMES("prompt", "instruction", "question", "problem", "query", "input");
    const char *const *answers =
        NAMES("completion", "output", "answer", "response", "solution", "target", "chosen");
    const char *prompt = usual_one(texts, prompts), *answer = usual_one(texts, answers);
    const char *asking = usual_one(chats, prompts), *reply = usual_one(chats, answers);
    reply = reply ? reply : answer;
    prompt = prompt ? prompt : first_other(texts, answer);
    answer = !prompt ? NULL : answer ? answer : first_other(texts, prompt);
    Path flags = {""};
    if (asking && reply)
        flags = path_format("%s%s", flag("prompt", asking).text, flag("completion", reply).text);
    else if (chats->count > 0)
        flags = flag("messages", chats->items[0]);
    else if (answer && strcmp(prompt, "instruction") == 0 && has(texts, "context"))
        flags = path_format("%s%s", flag("input", "context").text, flag("output", answer).text);
    else if (answer && strcmp(prompt, "instruction") == 0)
        flags = flag("output", answer);
    else if (answer)
        flags = path_format("%s%s", flag("prompt", prompt).text, flag("completion", answer).text);
    return path_format("Name one with --field%s%s", flags.text[0] ? ", or map them, as with:" : "",
                       flags.text);
}
