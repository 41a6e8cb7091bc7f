/* A parsed template. It lives on a Heap, and rendering does not change it. */
#pragma once

#include "data/chat/jinja/library/builtin.h"
#include "data/chat/jinja/values/operators.h"

/* Lists of nodes are linked by `next`. */
typedef enum {
    NODE_LITERAL,      /* value */
    NODE_NAME,         /* value, which is the name; place; a parameter's subject is its default */
    NODE_LIST,         /* items */
    NODE_TUPLE,        /* items */
    NODE_DICT,         /* items, each key before its value */
    NODE_ATTRIBUTE,    /* subject.value */
    NODE_ITEM,         /* subject[items] */
    NODE_SLICE,        /* subject[items], with three of them */
    NODE_CALL,         /* subject(items) */
    NODE_FILTER,       /* subject | value(items); in a block's filters the first has no subject */
    NODE_TEST,         /* subject is value(items) */
    NODE_KEYWORD,      /* value=subject, among arguments */
    NODE_UNPACK,       /* *subject, among arguments */
    NODE_UNPACK_NAMED, /* **subject */
    NODE_NOT,          /* not subject */
    NODE_PLUS,         /* +subject */
    NODE_MINUS,        /* -subject */
    NODE_AND,          /* items */
    NODE_OR,           /* items */
    NODE_ARITHMETIC,   /* items, from left to right, each but the first joined by its operator */
    NODE_COMPARISON,   /* the same */
    NODE_CONDITIONAL,  /* subject if condition else otherwise */

    NODE_OUTPUT,  /* {{ subject }}, or text */
    NODE_IF,      /* items, which are branches */
    NODE_BRANCH,  /* if condition: body; else has no condition */
    NODE_FOR,     /* for ... in subject if condition: body, else otherwise. The last three are
                     scopes; the first two bind the target, and the body `loop` too. */
    NODE_SET,     /* set target = subject */
    NODE_CAPTURE, /* as an expression, the output of body, a scope, through its filters */
    NODE_MACRO,   /* macro target: body, a scope whose items are the parameters */
    NODE_WITH,    /* with the names of body, a scope, bound to items */
    NODE_SCOPE,   /* binds its items, which are targets; then body, or subject, or both */
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

/* A macro's call, and the template as a whole, have a frame with a slot for each variable of each
 * scope within. `hops` counts the frames outwards from the one in which the name is used. */
typedef struct {
    int hops, slot;
} Place;

/* How a scope gives a variable its first value. */
typedef struct Variable {
    const String *name;
    enum { START_BOUND, START_UNDEFINED, START_GLOBAL, START_OUTER } start;
    int slot;
    int global; /* for START_GLOBAL, its place among the tree's */
    Place outer;
    struct Variable *next;
} Variable;

typedef struct Node Node;

struct Node {
    NodeKind kind;
    int line;
    int height;         /* of an expression */
    Operator joined_by; /* to the item before it */
    Object value;       /* a name has a NUL after it */
    Node *subject, *condition, *target, *items, *body, *otherwise;
    Node *next;
    const Builtin *builtin; /* of a filter or a test; NULL if it is not implemented */
    bool is_plain_key;      /* an attribute's name is not that of a dict's method */
    Place place;
    Variable *variables; /* of a scope */
    int slots;           /* of the scope that is a frame's outermost */
};

typedef struct {
    Node *root;   /* a scope */
    List globals; /* the names that may be read from outside */
} Tree;

static inline const char *node_name(const Node *node) {
    return node->value.string->data;
}
