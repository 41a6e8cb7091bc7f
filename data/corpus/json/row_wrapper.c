#include "data/corpus/json/row_wrapper.h"

#include <string.h>

#include "base/path.h"
#include "data/corpus/json/field_names.h"

typedef struct {
    const char *field;   /* --field, or NULL */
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

static bool has_content(const Value *row, const char *field) {
    for (const char *const *name = row_fields; !field && *name; name++)
        if (value_field(row, *name).kind)
            return true;
    return field && value_field(row, field).kind;
}

static Status consider(void *context, const char *name, const Value *value) {
    Search *search = context;
    Value first = first_row(value);
    bool readable = has_content(&first, search->field);
    if (first.kind && (readable || !search->readable))
        search->name = name;
    if (readable)
        search->names =
            path_format("%s%s%.40s", search->names.text, search->readable ? ", " : "", name);
    search->lists += first.kind != VALUE_ABSENT;
    search->readable += readable;
    return OK;
}

Status row_wrapper_find(const Value *row, const char *field, Wrapped *wrapped) {
    *wrapped = (Wrapped){0};
    if (has_content(row, field)) {
        Value list = field ? value_field(row, field) : (Value){0}, first = first_row(&list);
        *wrapped = (Wrapped){has_content(&first, NULL) ? field : NULL, NULL};
        return OK;
    }
    Search search = {field, .names = {""}};
    value_each_field(row, consider, &search);
    if (search.readable > 1)
        return fail(ERROR_INPUT, "it holds several lists of rows: %s. %s", search.names.text,
                    field ? "Take one out, as with: jq -c '.NAME[]'" : "Name one with --field");
    /* With rows that cannot be read, their own refusal names the fields to choose from. */
    if (search.readable == 1 || (search.lists == 1 && strcmp(search.name, "data") == 0))
        *wrapped = (Wrapped){search.name, field};
    return OK;
}
