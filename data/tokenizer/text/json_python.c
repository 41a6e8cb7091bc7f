#include "data/tokenizer/text/json_python.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum { MAX_DIGITS = 19, ESCAPE_BYTES = 6 };
/* A vocabulary of a million tokens fits, with as many merges. */
enum { TOKENIZER_MEMORY_BYTES = 512 << 20 };
static const double LEAST_HUGE = 1e19;

/* U+0000 passes through Jansson's parser as U+0001 and '0', and U+0001 as itself and '1'. Valid
 * JSON has neither but as an escape. Says whether there was any. */
static bool mark_nuls(const char *text, int64_t bytes, char *marked, int64_t *marked_bytes) {
    char *out = marked;
    for (const char *at = text, *end = text + bytes; at < end;) {
        if (*at == '\\' && end - at >= ESCAPE_BYTES && memcmp(at, "\\u000", 5) == 0 &&
            (at[5] == '0' || at[5] == '1')) {
            out = stpcpy(out, "\\u0001");
            *out++ = at[5];
            at += ESCAPE_BYTES;
            continue;
        }
        if (*at == '\\' && at + 1 < end)
            *out++ = *at++;
        *out++ = *at++;
    }
    *marked_bytes = out - marked;
    return *marked_bytes > bytes;
}

static char *spell_marks(const char *marked, int64_t *bytes) {
    char *spelt = NEW(char, (int64_t)strlen(marked) + 1), *out = spelt;
    for (const char *at = marked; *at; at++)
        if (*at != '\1')
            *out++ = *at;
        else
            out = stpcpy(out, *++at == '0' ? SPELT_NUL : "\1");
    *bytes = out - spelt;
    return spelt;
}

char *json_python_bytes(const char *spelt, int64_t *bytes) {
    char *text = NEW(char, (int64_t)strlen(spelt) + 1);
    *bytes = 0;
    for (const char *at = spelt; *at; (*bytes)++)
        if (strncmp(at, SPELT_NUL, 2) == 0)
            at += 2;
        else
            text[*bytes] = *at++;
    return text;
}

/* A copy with every key and string converted. Jansson bounds the depth. */
static json_t *respelt(json_t *value, char *(*convert)(const char *, int64_t *)) {
    json_t *copy, *item;
    int64_t bytes;
    if (json_is_string(value)) {
        char *text = convert(json_string_value(value), &bytes);
        copy = json_stringn_nocheck(text, (size_t)bytes);
        free(text);
    } else if (json_is_array(value)) {
        copy = json_array();
        for (size_t i = 0; i < json_array_size(value); i++)
            json_array_append_new(copy, respelt(json_array_get(value, i), convert));
    } else if (json_is_object(value)) {
        const char *key;
        copy = json_object();
        json_object_foreach(value, key, item) {
            char *text = convert(key, &bytes);
            json_object_setn_new_nocheck(copy, text, (size_t)bytes, respelt(item, convert));
            free(text);
        }
    } else {
        copy = json_incref(value);
    }
    return copy;
}

/* Where the value of the next key begins, or NULL. */
static char *next_value(const char *text, char *from) {
    for (char *at = strstr(from, "\":"); at; at = strstr(at + 1, "\":"))
        if (at > text && at[-1] != '\\')
            return at + 2 + strspn(at + 2, " ");
    return NULL;
}

/* With "e2" for its last two digits, such an integer is a real of the same size. */
static void make_huge_integers_real(char *text) {
    for (char *number = text; (number = next_value(text, number));) {
        size_t digits = strspn(number, "0123456789");
        if (digits > MAX_DIGITS && !strchr(".eE", number[digits])) {
            number[digits - 2] = 'e';
            number[digits - 1] = '2';
        }
    }
}

/* The reverse. Takes over `text`. */
static char *make_huge_reals_whole(char *text) {
    for (char *number = text, *end; (number = next_value(text, number));) {
        double value = strtod(number, &end);
        if (value < LEAST_HUGE || value > DBL_MAX || !memchr(number, 'e', (size_t)(end - number)) ||
            !strchr(",\n", *end))
            continue;
        int place = (int)(number - text);
        char *whole = memory_format("%.*s%.0f%s", place, text, value, end);
        free(text);
        text = whole;
        number = text + place;
    }
    return text;
}

Status json_python_parse(const char *text, int64_t bytes, json_t **object) {
    char *marked = NEW(char, bytes + bytes / ESCAPE_BYTES + 1);
    bool has_marks = mark_nuls(text, bytes, marked, &bytes);
    make_huge_integers_real(marked);
    json_t *parsed;
    Status status = json_parse_within(marked, bytes, TOKENIZER_MEMORY_BYTES, &parsed);
    free(marked);
    TRY(status);
    *object = has_marks ? respelt(parsed, spell_marks) : json_incref(parsed);
    json_decref(parsed);
    return OK;
}

char *json_python_print(const json_t *value) {
    json_t *plain = respelt((json_t *)value, json_python_bytes);
    char *text = json_print(plain);
    json_decref(plain);
    return make_huge_reals_whole(text);
}
