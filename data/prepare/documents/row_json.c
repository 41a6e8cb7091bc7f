#include "data/prepare/documents/row_json.h"

#include "data/prepare/documents/row_fields.h"

bool row_json_is_filled(const json_t *value) {
    return json_real_value(value) == FILLED_NULL;
}

json_t *row_json_get(const json_t *object, const char *key) {
    json_t *value = json_present(object, key);
    return row_json_is_filled(value) ? NULL : value;
}

const char *row_json_described(const json_t *value) {
    static const ValueKind kinds[] = {
        [JSON_OBJECT] = VALUE_OBJECT,   [JSON_ARRAY] = VALUE_LIST, [JSON_STRING] = VALUE_STRING,
        [JSON_INTEGER] = VALUE_INTEGER, [JSON_REAL] = VALUE_REAL,  [JSON_TRUE] = VALUE_BOOLEAN,
        [JSON_FALSE] = VALUE_BOOLEAN,   [JSON_NULL] = VALUE_NULL};
    ValueKind kind = !value                      ? VALUE_ABSENT
                     : row_json_is_filled(value) ? VALUE_NULL
                                                 : kinds[json_typeof(value)];
    return value_described(&(Value){.kind = kind});
}

Status row_json_decode(json_t *given, json_t **value) {
    const char *text = json_string_value(given);
    *value = text ? NULL : json_incref(given);
    if (!text || strspn(text, " \t\r\n") == json_string_length(given))
        return OK;
    TRY(json_check_size(text, (int64_t)json_string_length(given), JSON_MEMORY_BYTES));
    json_error_t error;
    *value = json_loadb(text, json_string_length(given), JSON_DECODE_ANY | JSON_ALLOW_NUL, &error);
    if (!*value) {
        error.text[strcspn(error.text, "\r\n")] = '\0';
        return fail(ERROR_INPUT, "it is a string, and not valid JSON: %s", error.text);
    }
    if (json_is_null(*value))
        *value = NULL;
    return OK;
}

Status row_json_field(RowReader *reader, const Value *row, const char *field, json_t **value) {
    Value given = row_use(reader, row, field);
    *value = NULL;
    if (!value_has_any(&given))
        return OK;
    if (given.kind < VALUE_STRING)
        return fail(ERROR_INPUT, "the field \"%s\" is %s, not a list or an object", field,
                    value_described(&given));
    json_t *copy = value_to_json(&given, reader->repairs.numbers);
    Status status = error_context(row_json_decode(copy, value), "the field \"%s\"", field);
    json_decref(copy);
    return status;
}

Status row_json_settle(json_t *value) {
    const char *key;
    json_t *item;
    void *next;
    if (json_real_value(value) == LOST_NUMBER)
        return fail(ERROR_INPUT,
                    "it holds a whole number beyond 63 bits, NaN, Infinity, or a table's "
                    "date or decimal, whose spelling is lost; store that as a string");
    for (size_t i = 0; i < json_array_size(value); i++)
        TRY(row_json_settle(json_array_get(value, i)));
    json_object_foreach_safe(value, next, key, item) {
        if (row_json_is_filled(item))
            json_object_del(value, key);
        else
            TRY(row_json_settle(item));
    }
    return OK;
}
