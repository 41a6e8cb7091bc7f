#include <cmath>
#include <cstring>
#include <simdjson.h>

// After the standard headers, which use the name of its macro fail().
extern "C" {
#include "base/memory.h"
}
#include "data/corpus/json/json_row.h"

namespace dom = simdjson::dom;

struct RowParser {
    dom::parser parser;
};

static_assert(simdjson::SIMDJSON_PADDING <= ROW_PADDING);
static_assert(simdjson::DEFAULT_MAX_DEPTH == MAX_ROW_DEPTH);
static_assert(sizeof(dom::element) <= sizeof(Value::element) &&
              std::is_trivially_copyable_v<dom::element>);

namespace {

constexpr size_t KEPT_CAPACITY = 4 << 20;
constexpr double REPAIRED_NUMBER = 0.5;

Value string_value(std::string_view text) {
    return {VALUE_STRING, int64_t(text.size()), text.data(), {}};
}

Value value_of(dom::element element) {
    Value value{};
    switch (element.type()) {
    case dom::element_type::STRING: return string_value(element.get_string().value_unsafe());
    case dom::element_type::INT64:
        return {VALUE_INTEGER, element.get_int64().value_unsafe(), nullptr, {}};
    case dom::element_type::BOOL:
        return {VALUE_BOOLEAN, element.get_bool().value_unsafe(), nullptr, {}};
    case dom::element_type::NULL_VALUE: value.kind = VALUE_NULL; break;
    case dom::element_type::OBJECT: value.kind = VALUE_OBJECT; break;
    case dom::element_type::ARRAY:
        value = {VALUE_LIST, element.get_array().value_unsafe().size() > 0, nullptr, {}};
        break;
    default:
        double real = element.get_double().value_unsafe();
        if (real == FILLED_NULL)
            return {VALUE_NULL, 0, nullptr, {}};
        bool whole = std::abs(real) < 0x1p53 && real == std::floor(real);
        return {whole ? VALUE_INTEGER : VALUE_REAL, whole ? int64_t(real) : 0, nullptr, {}};
    }
    std::memcpy(value.element, &element, sizeof element);
    return value;
}

dom::element element_of(const Value *value) {
    dom::element element;
    std::memcpy(static_cast<void *>(&element), value->element, sizeof element);
    return element;
}

json_t *json_of(dom::element element, bool repaired) {
    switch (element.type()) {
    case dom::element_type::STRING: {
        std::string_view text = element.get_string().value_unsafe();
        return json_stringn_nocheck(text.data(), text.size());
    }
    case dom::element_type::INT64: return json_integer(element.get_int64().value_unsafe());
    case dom::element_type::DOUBLE: {
        double real = element.get_double().value_unsafe();
        return json_real(repaired && std::abs(real) == REPAIRED_NUMBER ? LOST_NUMBER : real);
    }
    case dom::element_type::BOOL: return json_boolean(element.get_bool().value_unsafe());
    case dom::element_type::NULL_VALUE: return json_null();
    case dom::element_type::ARRAY: {
        json_t *list = json_array();
        dom::array items = element.get_array().value_unsafe();
        for (dom::element item : items)
            json_array_append_new(list, json_of(item, repaired));
        return list;
    }
    case dom::element_type::OBJECT: {
        json_t *object = json_object();
        dom::object fields = element.get_object().value_unsafe();
        for (dom::key_value_pair field : fields)
            json_object_setn_new_nocheck(object, field.key.data(), field.key.size(),
                                         json_of(field.value, repaired));
        return object;
    }
    default: return json_real(LOST_NUMBER);
    }
}

} // namespace

RowParser *row_parser_create() {
    return new RowParser;
}

void row_parser_destroy(RowParser *parser) {
    delete parser;
}

Status row_parse(RowParser *parser, const char *text, int64_t bytes, Value *row) {
    if (parser->parser.capacity() > KEPT_CAPACITY)
        parser->parser = dom::parser();
    dom::element root;
    simdjson::error_code error = parser->parser.parse(text, size_t(bytes), false).get(root);
    if (error == simdjson::MEMALLOC)
        memory_exhausted();
    if (error == simdjson::DEPTH_ERROR)
        return fail(ERROR_INPUT, "it reaches the limit of %d levels of nesting", MAX_ROW_DEPTH);
    if (error)
        return fail(ERROR_INPUT, "%s", simdjson::error_message(error));
    *row = value_of(root);
    return OK;
}

Value value_field(const Value *object, const char *name) {
    Value found{};
    if (object->kind != VALUE_OBJECT)
        return found;
    dom::object fields = element_of(object).get_object().value_unsafe();
    for (dom::key_value_pair field : fields)
        if (field.key == name)
            found = value_of(field.value);
    return found;
}

Status value_each(const Value *list, ValueVisit visit, void *context) {
    if (list->kind != VALUE_LIST)
        return OK;
    dom::array items = element_of(list).get_array().value_unsafe();
    for (dom::element element : items) {
        Value item = value_of(element);
        TRY(visit(context, &item));
    }
    return OK;
}

Status value_each_field(const Value *object, FieldVisit visit, void *context) {
    if (object->kind != VALUE_OBJECT)
        return OK;
    dom::object fields = element_of(object).get_object().value_unsafe();
    for (dom::key_value_pair field : fields) {
        Value value = value_of(field.value);
        TRY(visit(context, field.key.data(), &value));
    }
    return OK;
}

json_t *value_to_json(const Value *value, bool repaired) {
    return value->kind == VALUE_STRING ? json_stringn_nocheck(value->text, size_t(value->number))
                                       : json_of(element_of(value), repaired);
}
