/* Python's values, as far as templates meet them. They live on a Heap, and only a namespace or a
 * generator changes once it is made.
 *
 * Every value, and every byte of a string, has an origin: a number that the caller gave to a part
 * of its input, or ORIGIN_TEMPLATE. */
#pragma once

#include <string.h>

#include "base/json.h"
#include "data/chat/jinja/values/heap.h"

enum { ORIGIN_TEMPLATE = 0 };

typedef enum {
    KIND_ABSENT, /* an argument that was not given; no template sees it */
    KIND_UNDEFINED,
    KIND_NONE,
    KIND_BOOLEAN,
    KIND_INTEGER,
    KIND_REAL,
    KIND_STRING,
    KIND_LIST,
    KIND_TUPLE,
    KIND_RANGE,
    KIND_VIEW,      /* a dict's keys(), values() or items() */
    KIND_GENERATOR, /* what map, select and their like give: true, and read only once */
    KIND_DICT,
    KIND_NAMESPACE,
    KIND_LOOP,
    KIND_MACRO,
    KIND_FUNCTION,
} Kind;

/* The bytes from `start` to `end` of a string. */
typedef struct {
    int64_t start, end;
    int32_t origin;
} Span;

/* Valid UTF-8, with no NUL after it. Without spans all of it has the origin of its Object; with
 * them, which are in order, what lies between is the template's. An empty span marks the place of
 * an empty input. */
typedef struct {
    const char *data;
    int64_t bytes;
    const Span *spans;
    int64_t span_count;
} String;

typedef struct List List;

typedef struct {
    uint8_t kind; /* a Kind */
    bool safe;    /* a string is Markup, which escapes what is added to it */
    int32_t origin;
    union {
        const char *name; /* of what is undefined, or NULL */
        int64_t integer;  /* of a boolean too */
        double real;
        const String *string;
        List *list; /* a dict's or a namespace's has each key before its value */
        struct Loop *loop;
        const struct Macro *macro;
        const struct Function *function;
    };
} Object;

struct List {
    Object *items;
    int64_t count, capacity;
    enum { GENERATOR_FRESH, GENERATOR_BEGUN, GENERATOR_SPENT } state;
};

#define OBJECT_NONE ((Object){.kind = KIND_NONE})

static inline Object object_undefined(const char *name) {
    return (Object){.kind = KIND_UNDEFINED, .name = name};
}

static inline Object object_boolean(bool value) {
    return (Object){.kind = KIND_BOOLEAN, .integer = value};
}

static inline Object object_integer(int64_t value) {
    return (Object){.kind = KIND_INTEGER, .integer = value};
}

static inline Object object_real(double value) {
    return (Object){.kind = KIND_REAL, .real = value};
}

/* These three borrow the text. */
Object object_string(Heap *heap, const char *data, int64_t bytes, int32_t origin);
Object object_text(Heap *heap, const char *text);
Object object_from_json(Heap *heap, const json_t *value, int32_t origin);

/* An empty one, of any kind that has a List. */
Object object_container(Heap *heap, Kind kind);
void list_add(Heap *heap, List *list, Object item);
Object object_pair(Heap *heap, Object first, Object second);

/* Absent if there is no such key. */
Object dict_get(Heap *heap, const List *dict, Object key);
void dict_set(Heap *heap, List *dict, Object key, Object value);

static inline bool object_is_whole(Object object) {
    return object.kind == KIND_INTEGER || object.kind == KIND_BOOLEAN;
}

static inline bool object_is_number(Object object) {
    return object_is_whole(object) || object.kind == KIND_REAL;
}

static inline double object_as_real(Object number) {
    return number.kind == KIND_REAL ? number.real : (double)number.integer;
}

/* A long double holds any integer of 64 bits exactly. */
static inline long double object_as_exact(Object number) {
    return number.kind == KIND_REAL ? number.real : (long double)number.integer;
}

static inline bool string_equals(const String *string, const char *text) {
    return (size_t)string->bytes == strlen(text) &&
           memcmp(string->data, text, (size_t)string->bytes) == 0;
}

bool object_is_true(Object object);
bool object_equals(Heap *heap, Object one, Object other);
/* Fails for what cannot be a dict's key. */
Status object_check_hashable(Heap *heap, Object object);

/* Python's name for its type. */
const char *object_type(Object object);
/* Says that the object cannot be `verb`, such as "iterated over", or else what is undefined. */
void object_complain(Object object, const char *verb);
#define object_refuse(object, verb) (object_complain((object), (verb)), ERROR_INPUT)
