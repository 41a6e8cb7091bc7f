#include "data/corpus/json/row_wrapper.h"

#include <string.h>

#include "base/path.h"
#include "data/corpus/json/field_names.h"

typedef struct {
    const Columns *columns;
    int lists, readable; /* fields that hold objects, and those whose objects can be read */
    const char *name;    /* of the last that can, or else of the last */
    Path names;
} Search;

static Status take_first(void *first, const Value *item) {
    *(Value *)first = *item;
    return ERROR_INPUT; /* only to stop */
}

/* Absent unless the list holds objects that are not messages. */
static Value first_row(const Value *list) {
    Value first = {0};
    value_each(list, take_first, &first);
    bool is_message = value_field(&first, "role").kind || value_field(&first, "from").kind;
    return first.kind == VALUE_OBJECT && !is_message ? first : (Value){0};
}

static bool has_one_of(const Columns *columns, const Value *row, const char *const *names) {
    for (; *names; names++)
        if (columns_get(columns, row, *names).kind)
            return true;
    return false;
}

static bool is_readable(const Columns *columns, const Value *row) {
    return has_one_of(columns, row, columns->content ? NAMES(columns->content) : row_fields);
}

static bool has_content(const Columns *columns, const Value *row) {
    if (has_one_of(columns, row, NAMES(CERTAIN_FIELDS)) ||
        (has_one_of(columns, row, NAMES("instruction")) &&
         has_one_of(columns, row, NAMES("output"))) ||
        (has_one_of(columns, row, NAMES("chosen")) && has_one_of(columns, row, NAMES("rejected"))))
        return true;
    EACH_NAME (name, "conversations", "conversation") {
        Value list = columns_get(columns, row, *name), first = first_row(&list);
        if (list.kind == VALUE_LIST && !is_readable(columns, &first))
            return true;
    }
    return false;
}

static Status consider(void *context, const char *name, const Value *value) {
    Search *search = context;
    Value first = first_row(value);
    bool readable = is_readable(search->columns, &first);
    if (first.kind && (readable || !search->readable))
        search->name = name;
    if (readable)
        search->names =
            path_format("%s%s%.40s", search->names.text, search->readable ? ", " : "", name);
    search->lists += first.kind != VALUE_ABSENT;
    search->readable += readable;
    return OK;
}

Status row_wrapper_find(const Value *row, const Columns *columns, Wrapped *wrapped) {
    const char *field = columns->content;
    *wrapped = (Wrapped){0};
    if (field && is_readable(columns, row)) {
        Value list = value_field(row, field), first = first_row(&list);
        *wrapped = (Wrapped){has_one_of(columns, &first, row_fields) ? field : NULL, NULL};
        return OK;
    }
    if (!field && has_content(columns, row))
        return OK;
    Search search = {columns, .names = {""}};
    value_each_field(row, consider, &search);
    if (search.readable > 1)
        return fail(ERROR_INPUT, "it holds several lists of rows: %s. %s", search.names.text,
                    field ? "Take one out, as with: jq -c '.NAME[]'" : "Name one with --field");
    /* With rows that cannot be read, their own refusal names the fields to choose from. */
    if (search.readable == 1 || (search.lists == 1 && strcmp(search.name, "data") == 0))
        *wrapped = (Wrapped){search.name, field};
    return OK;
}
