/* A filter, a test, a method or a global function, as a row of a table, and how one is called. */
#pragma once

#include "data/chat/jinja/values/object.h"

enum { BUILTIN_MAX_PARAMETERS = 4 };

typedef struct {
    List positional;
    List named; /* a dict's list */
} Arguments;

typedef struct Builtin Builtin;

typedef struct {
    Heap *heap;
    const Builtin *builtin;
    Object self;                          /* what is filtered or tested, or whose method it is */
    Object given[BUILTIN_MAX_PARAMETERS]; /* by parameter; absent where there was none */
    const Arguments *arguments;
} Call;

struct Builtin {
    const char *name;
    Status (*run)(const Call *call, Object *result);
    int variant; /* tells the rows apart that share `run` */
    int required;
    const char *parameters[BUILTIN_MAX_PARAMETERS];
    bool is_variadic;   /* it reads `arguments` itself */
    bool takes_text;    /* `self` is printed first, if it is no string */
    bool is_positional; /* its parameters cannot be named */
};

/* A method with its object, or a global function. `builtin` is NULL for one that Python has and
 * this does not. */
typedef struct Function {
    const char *name;
    const Builtin *builtin;
    Object self;
} Function;

/* In a table that ends with a row without a name; NULL if it has none such. */
const Builtin *builtin_find(const Builtin *table, const char *name, int64_t bytes);
Status builtin_call(Heap *heap, const Builtin *builtin, Object self, const Arguments *arguments,
                    Object *result);
Object builtin_bound(Heap *heap, const char *name, const Builtin *builtin, Object self);

/* These read a parameter by its place. An absent one leaves `value` as it is; so does None for the
 * last. */
Status call_integer(const Call *call, int place, int64_t *value);
Status call_string(const Call *call, int place, const String **value);
Status call_string_or_none(const Call *call, int place, const String **value);
