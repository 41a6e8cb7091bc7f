#include "base/json.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffers.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/unicode.h"

#define MAX_FILE_BYTES (64 * MIB)

static void *allocate(size_t bytes) {
    void *pointer = malloc(bytes);
    if (!pointer)
        memory_exhausted();
    return pointer;
}

/* Or Jansson would drop a value, or call a good file invalid, where memory runs out. */
__attribute__((constructor)) static void set_allocator(void) {
    json_set_alloc_funcs(allocate, free);
}

Status json_check_size(const char *text, int64_t bytes, int64_t memory) {
    /* What Jansson 2.14 takes for the value that each begins or follows, besides a string's text.
     */
    static const unsigned char costs[UCHAR_MAX + 1] = {
        ['{'] = 224, ['['] = 128, ['"'] = 48, [','] = 40};
    int64_t needed = 0;
    for (int64_t at = 0; at < bytes && needed <= memory; at++) {
        needed += costs[(unsigned char)text[at]];
        if (text[at] == '"')
            while (++at < bytes && text[at] != '"')
                at += text[at] == '\\';
    }
    if (needed <= memory)
        return OK;
    return fail(
        ERROR_INPUT,
        "it has far more JSON values than a real one, and they would take over %lld MiB; it "
        "is damaged, or of another kind",
        (long long)(memory / MIB));
}

Status json_parse(const char *text, int64_t bytes, json_t **object) {
    return json_parse_within(text, bytes, JSON_MEMORY_BYTES, object);
}

Status json_parse_within(const char *text, int64_t bytes, int64_t memory, json_t **object) {
    ByteOrderMark mark = unicode_byte_order_mark(text, bytes);
    if (strcmp(mark.encoding, UTF8) != 0)
        return fail(ERROR_INPUT, "it is %.6s; save it as UTF-8", mark.encoding);
    TRY(json_check_size(text, bytes, memory));
    json_error_t error;
    json_t *parsed =
        json_loadb(text + mark.bytes, (size_t)(bytes - mark.bytes), JSON_REJECT_DUPLICATES, &error);
    if (!parsed)
        return fail(ERROR_INPUT, "line %d is not valid JSON: %s", error.line, error.text);
    if (!json_is_object(parsed)) {
        json_decref(parsed);
        return fail(ERROR_INPUT, "it holds a list where a JSON object belongs");
    }
    *object = parsed;
    return OK;
}

Status json_read(const char *path, json_t **object) {
    char *text;
    int64_t bytes;
    TRY(file_load(path, MAX_FILE_BYTES, &text, &bytes));
    const char *outer = memory_note_reading(path);
    Status status = json_parse(text, bytes, object);
    memory_note_reading(outer);
    free(text);
    if (status != OK)
        error_context(status, "%s", path);
    return status;
}

json_t *json_present(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static Status wrong(const char *key, const json_t *value, const char *wanted) {
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    error_set("%s is %.60s; it must be %s", key, text ? text : "missing", wanted);
    free(text);
    return ERROR_INPUT;
}

Status json_need_integer(const json_t *object, const char *key, int64_t min, int64_t max,
                         int64_t *value) {
    const json_t *item = json_object_get(object, key);
    if (json_is_integer(item) && json_integer_value(item) >= min &&
        json_integer_value(item) <= max) {
        *value = json_integer_value(item);
        return OK;
    }
    char wanted[96];
    snprintf(wanted, sizeof wanted, "a whole number from %" PRId64 " to %" PRId64, min, max);
    return wrong(key, item, wanted);
}

Status json_optional_integer(const json_t *object, const char *key, int64_t min, int64_t max,
                             int64_t *value) {
    return json_present(object, key) ? json_need_integer(object, key, min, max, value) : OK;
}

Status json_optional_number(const json_t *object, const char *key, double min, double max,
                            double *value) {
    const json_t *item = json_present(object, key);
    if (!item)
        return OK;
    if (json_is_number(item) && json_number_value(item) >= min && json_number_value(item) <= max) {
        *value = json_number_value(item);
        return OK;
    }
    char wanted[96];
    snprintf(wanted, sizeof wanted, "a number from %g to %g", min, max);
    return wrong(key, item, wanted);
}

Status json_optional_boolean(const json_t *object, const char *key, bool *value) {
    const json_t *item = json_present(object, key);
    if (item && !json_is_boolean(item))
        return wrong(key, item, "true or false");
    if (item)
        *value = json_is_true(item);
    return OK;
}

Status json_optional_string(const json_t *object, const char *key, const char **value) {
    const json_t *item = json_present(object, key);
    if (item && !json_is_string(item))
        return wrong(key, item, "a string");
    if (item)
        *value = json_string_value(item);
    return OK;
}

Status json_need_hex(const json_t *object, const char *key, uint64_t *value) {
    const json_t *item = json_object_get(object, key);
    const char *text = json_string_value(item);
    if (!text || strlen(text) != 16 || strspn(text, "0123456789abcdef") != 16)
        return wrong(key, item, "16 hexadecimal digits");
    *value = strtoull(text, NULL, 16);
    return OK;
}

bool json_lists(const json_t *array, const json_t *value) {
    for (size_t i = 0; i < json_array_size(array); i++)
        if (json_equal(json_array_get(array, i), value))
            return true;
    return false;
}

json_t *json_hex(uint64_t value) {
    return json_sprintf("%016" PRIx64, value);
}

json_t *json_text(const char *text) {
    json_t *string = json_string(text);
    if (string)
        return string;
    char *plain = memory_format("%s", text);
    for (char *at = plain; *at; at++)
        if ((unsigned char)*at >= 0x80)
            *at = '?';
    string = json_string(plain);
    free(plain);
    return string;
}

/* Byte b is kept as U+10FE00 + b, which UTF-8 begins with these. */
enum { FIRST_KEPT_BYTE = 0x10FE00 };
static const char *const kept_byte_starts[] = {"\xF4\x8F\xBA", "\xF4\x8F\xBB"};

static bool has_kept_bytes(const char *text) {
    return strstr(text, kept_byte_starts[0]) || strstr(text, kept_byte_starts[1]);
}

json_t *json_bytes(const char *text) {
    if (utf8_is_valid(text, (int64_t)strlen(text)) && !has_kept_bytes(text))
        return json_string(text);
    Text kept = {0};
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        Character character = character_of(*at < 0x80 ? *at : FIRST_KEPT_BYTE + *at);
        text_add(&kept, character.text, character.bytes);
    }
    json_t *string = json_string(kept.data);
    free(kept.data);
    return string;
}

static json_t *restored_bytes(const char *text) {
    Text bytes = {0};
    for (int64_t at = 0; text[at];)
        text_add(&bytes, &(char){(char)utf8_next(text, &at)}, 1);
    json_t *string = json_string_nocheck(bytes.data);
    free(bytes.data);
    return string;
}

/* Such strings are few, so what they stand for is kept until the process ends. */
const char *json_bytes_value(const json_t *string) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static json_t *restored;
    const char *text = json_string_value(string);
    if (!text || !has_kept_bytes(text))
        return text;
    pthread_mutex_lock(&mutex);
    if (!restored)
        restored = json_object();
    if (!json_object_get(restored, text))
        json_object_set_new(restored, text, restored_bytes(text));
    text = json_string_value(json_object_get(restored, text));
    pthread_mutex_unlock(&mutex);
    return text;
}

Digits digits_of(double value) {
    Digits digits;
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits.text, sizeof digits.text, "%.*g", precision, value);
        if (strtod(digits.text, NULL) == value)
            break;
    }
    return digits;
}

/* Jansson's precision holds for a whole document: 15 digits show 0.1 as typed, 17 are exact. */
char *json_print(const json_t *value) {
    char *text = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_t *back = json_loads(text, 0, NULL);
    if (!json_equal(back, value)) {
        free(text);
        text = json_dumps(value, JSON_INDENT(2));
    }
    json_decref(back);
    char *line = memory_format("%s\n", text ? text : "null");
    free(text);
    return line;
}

Status json_save(const char *path, json_t *value) {
    char *text = json_print(value);
    json_decref(value);
    Status status = file_replace(path, text);
    free(text);
    return status;
}
