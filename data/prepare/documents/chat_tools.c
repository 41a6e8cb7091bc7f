#include "data/prepare/documents/chat_tools.h"

#include <math.h>

#include "data/corpus/json/field_names.h"

#define AS_STRINGS "store the %s as a string of JSON, or give JSON Lines"

static bool is_word(const json_t *value, const char *word) {
    return json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

static bool has_type(const json_t *schema, const char *type) {
    const json_t *types = json_object_get(schema, "type");
    bool found = is_word(types, type);
    for (size_t i = 0; i < json_array_size(types); i++)
        found |= is_word(json_array_get(types, i), type);
    EACH_NAME (key, "anyOf", "oneOf")
        for (size_t i = 0; i < json_array_size(json_object_get(schema, *key)); i++)
            found |= has_type(json_array_get(json_object_get(schema, *key), i), type);
    return found;
}

static bool says_nullable(const json_t *schema) {
    return has_type(schema, "null") || json_is_true(json_object_get(schema, "nullable"));
}

static bool may_be_null(const json_t *schema) {
    return says_nullable(schema) ||
           !(row_json_get(schema, "type") || row_json_get(schema, "anyOf") ||
             row_json_get(schema, "oneOf"));
}

/* Of a schema's keys only a default may be null. */
static Status check_defaults(json_t *value) {
    const char *key;
    json_t *item;
    if (row_json_is_filled(json_object_get(value, "default")) && says_nullable(value))
        return fail(ERROR_INPUT,
                    "the table cannot tell a \"default\" of null from none; " AS_STRINGS, "tools");
    for (size_t i = 0; i < json_array_size(value); i++)
        TRY(check_defaults(json_array_get(value, i)));
    json_object_foreach(value, key, item) {
        TRY(check_defaults(item));
    }
    return OK;
}

static void note_if_typed(RowReader *reader, const json_t *given) {
    if (reader->batch->source.typed && json_is_object(given))
        reader->batch->effects |= EFFECT_TYPED_TOOLS;
}

/* A function's schema may stand alone, as in ShareGPT, or beside its type. */
static Status add_tool(json_t *given, json_t *tools) {
    json_t *tool;
    TRY(row_json_decode(given, &tool));
    Status status = json_is_object(tool)
                        ? check_defaults(tool)
                        : fail(ERROR_INPUT, "it is %s, not an object", row_json_described(tool));
    if (status == OK)
        status = row_json_settle(tool);
    const json_t *type = json_object_get(tool, "type");
    if (json_object_get(tool, "name") && !json_object_get(tool, "function") &&
        (!type || is_word(type, "function"))) {
        json_object_del(tool, "type");
        tool = json_pack("{s:s, s:o}", "type", "function", "function", tool);
    }
    json_array_append_new(tools, tool);
    return status;
}

static bool holds_anything(const json_t *value) {
    const char *key;
    json_t *item;
    json_object_foreach((json_t *)value, key, item) {
        if (row_json_get(value, key))
            return true;
    }
    return json_is_array(value) ? json_array_size(value) > 0 : value && !json_is_object(value);
}

static Status add_tools(const char *field, json_t *given, json_t **tools) {
    if (!holds_anything(given))
        return OK;
    if (!json_is_array(given))
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not a list", field,
                    row_json_described(given));
    if (*tools)
        return fail(ERROR_INPUT, "the row has both \"tools\" and \"functions\"; keep one");
    *tools = json_array();
    for (size_t i = 0; i < json_array_size(given); i++)
        TRY(error_context(add_tool(json_array_get(given, i), *tools), "%s[%zu]", field, i));
    return OK;
}

Status chat_tools_read(RowReader *reader, const Value *row, json_t **tools) {
    *tools = NULL;
    EACH_NAME (field, "tools", "functions") {
        json_t *given;
        Status status = row_json_field(reader, row, *field, &given);
        if (status == OK)
            status = add_tools(*field, given, tools);
        if (columns_get(reader->settings->columns, row, *field).kind == VALUE_LIST)
            note_if_typed(reader, json_array_get(given, 0));
        json_decref(given);
        TRY(status);
    }
    return OK;
}

static const json_t *function_named(const json_t *tools, const json_t *name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (json_equal(json_object_get(function, "name"), name))
            return function;
    }
    return NULL;
}

static bool is_required(const json_t *schema, const char *key) {
    const json_t *required = json_object_get(schema, "required");
    for (size_t i = 0; i < json_array_size(required); i++)
        if (is_word(json_array_get(required, i), key))
            return true;
    return false;
}

/* Leaves filled in what was no key. `schema` is NULL where it is not known. */
static Status restore(json_t *value, const json_t *schema) {
    const json_t *properties = json_object_get(schema, "properties");
    const char *key;
    json_t *item;
    for (size_t i = 0; i < json_array_size(value); i++)
        TRY(restore(json_array_get(value, i), json_object_get(schema, "items")));
    json_object_foreach(value, key, item) {
        const json_t *property = json_object_get(properties, key);
        double real = json_real_value(item);
        if (!row_json_is_filled(item)) {
            TRY(restore(item, property));
            if (json_is_real(item) && has_type(property, "integer") && real == floor(real) &&
                fabs(real) < 0x1p53)
                json_object_set_new(value, key, json_integer((json_int_t)real));
        } else if (property && says_nullable(property) && is_required(schema, key)) {
            json_object_set_new(value, key, json_null());
        } else if (!properties || (property && may_be_null(property))) {
            return fail(
                ERROR_INPUT,
                "the table cannot tell whether the argument \"%.60s\" was null or left out, "
                "and %s; " AS_STRINGS,
                key, properties ? "its schema allows both" : "no tool's schema says", "arguments");
        }
    }
    return OK;
}

/* A function without parameters takes no argument. */
static Status restore_arguments(json_t *arguments, const json_t *function) {
    const json_t *parameters = json_object_get(function, "parameters");
    json_t *none = function && !json_object_get(parameters, "properties") &&
                           (!parameters || has_type(parameters, "object"))
                       ? json_pack("{s:{}}", "properties")
                       : NULL;
    Status status = restore(arguments, none ? none : parameters);
    json_decref(none);
    return status;
}

static Status read_arguments(RowReader *reader, const json_t *function, const json_t *tools,
                             json_t **arguments) {
    json_t *given = row_json_get(function, "arguments");
    given = given ? given : row_json_get(function, "parameters");
    TRY(row_json_decode(given, arguments));
    if (!*arguments)
        *arguments = json_object();
    if (!json_is_object(*arguments))
        return fail(ERROR_INPUT, "it is %s, not an object", row_json_described(*arguments));
    note_if_typed(reader, given);
    if (reader->batch->source.typed && json_is_object(given))
        TRY(restore_arguments(*arguments,
                              function_named(tools, json_object_get(function, "name"))));
    return row_json_settle(*arguments);
}

static Status add_call(RowReader *reader, const json_t *call, const json_t *tools, json_t *calls) {
    const json_t *inner = row_json_get(call, "function"), *function = inner ? inner : call;
    json_t *name = row_json_get(function, "name"), *type = row_json_get(call, "type"), *arguments;
    if (type && !is_word(type, "function"))
        return fail(ERROR_INPUT, "only calls of the type \"function\" are supported");
    if (!json_is_string(name))
        return fail(ERROR_INPUT, "a call's \"name\" is %s, not a string", row_json_described(name));
    Status status = error_context(read_arguments(reader, function, tools, &arguments), "arguments");
    if (status == OK)
        json_array_append_new(calls, json_pack("{s:O*, s:s, s:{s:O, s:O}}", "id",
                                               row_json_get(call, "id"), "type", "function",
                                               "function", "name", name, "arguments", arguments));
    json_decref(arguments);
    return status;
}

Status chat_tools_add_calls(RowReader *reader, json_t *given, const json_t *tools, json_t *calls) {
    json_t *list;
    TRY(row_json_decode(given, &list));
    Status status = OK;
    if (!json_is_array(list) && holds_anything(list))
        status = add_call(reader, list, tools, calls);
    for (size_t i = 0; i < json_array_size(list) && status == OK; i++)
        status = add_call(reader, json_array_get(list, i), tools, calls);
    json_decref(list);
    return status;
}
