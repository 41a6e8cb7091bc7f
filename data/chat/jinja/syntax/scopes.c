#include "data/chat/jinja/syntax/scopes.h"

#include "base/numbers.h"

typedef struct Scope {
    Heap *heap;
    Tree *tree;
    Node *node;
    Node *frame; /* the scope that counts this one's slots */
    const struct Scope *outer;
} Scope;

static Variable *find_own(const Scope *scope, const Node *name) {
    for (Variable *variable = scope->node->variables; variable && heap_spend(scope->heap, 1);
         variable = variable->next)
        if (strcmp(variable->name->data, node_name(name)) == 0)
            return variable;
    return NULL;
}

static bool find(const Scope *scope, const Node *name, Place *place) {
    for (int hops = 0; scope; hops += scope->node == scope->frame, scope = scope->outer) {
        const Variable *variable = find_own(scope, name);
        if (variable) {
            *place = (Place){hops, variable->slot};
            return true;
        }
    }
    return false;
}

static int global_index(const Scope *scope, Object name) {
    List *globals = &scope->tree->globals;
    int index = 0;
    while (index < globals->count && heap_spend(scope->heap, 1) &&
           !object_equals(scope->heap, globals->items[index], name))
        index++;
    if (index == globals->count)
        list_add(scope->heap, globals, name);
    return index;
}

/* `start` holds unless an outer scope has the name. */
static void declare(const Scope *scope, const Node *name, int start) {
    if (find_own(scope, name))
        return;
    Variable *variable = HEAP_NEW(scope->heap, Variable, 1);
    *variable = (Variable){.name = name->value.string,
                           .start = start,
                           .slot = scope->frame->slots++,
                           .next = scope->node->variables};
    if (start != START_BOUND && find(scope, name, &variable->outer))
        variable->start = START_OUTER;
    else if (start == START_GLOBAL)
        variable->global = global_index(scope, name->value);
    scope->node->variables = variable;
}

static void note_mentions(const Scope *scope, const Node *node, bool in_branch);

static void note_target(const Scope *scope, const Node *target, int start) {
    if (target->kind == NODE_NAME)
        declare(scope, target, start);
    else if (target->kind == NODE_ATTRIBUTE)
        note_mentions(scope, target->subject, false);
    for (const Node *item = target->items; item; item = item->next)
        note_target(scope, item, start);
}

/* Of the scope's own code, in order, and not of the scopes within it. */
static void note_mentions(const Scope *scope, const Node *node, bool in_branch) {
    for (; node && node->kind != NODE_SCOPE; node = node->next) {
        if (node->kind == NODE_NAME && !find(scope, node, &(Place){0}))
            declare(scope, node, START_GLOBAL);
        const Node *parts[] = {node->condition, node->subject, node->otherwise, node->items,
                               node->body};
        for (int i = 0; i < COUNT_OF(parts); i++)
            note_mentions(scope, parts[i], in_branch || node->kind == NODE_BRANCH);
        if (node->target)
            note_target(scope, node->target, in_branch ? START_GLOBAL : START_UNDEFINED);
    }
}

static Status resolve_scope(const Scope *scope);

/* Jinja gives these a meaning of their own, the last three in a macro. */
static Status refuse_special(const Scope *scope, const Node *name) {
    static const char *const names[] = {"self", "caller", "varargs", "kwargs"};
    const Variable *variable = NULL;
    for (int i = 0; i < (scope->frame == scope->tree->root ? 1 : COUNT_OF(names)); i++) {
        if (strcmp(node_name(name), names[i]) != 0)
            continue;
        for (const Scope *at = scope; at && !variable; at = at->outer)
            variable = find_own(at, name);
        if (!variable || variable->start != START_BOUND)
            return fail(ERROR_INPUT, "line %d: %s is not supported", name->line, names[i]);
    }
    return OK;
}

static Status place_names(const Scope *scope, Node *node) {
    for (; node; node = node->next) {
        if (node->kind == NODE_NAME) {
            find(scope, node, &node->place);
            TRY(refuse_special(scope, node));
        }
        Node *parts[] = {node->condition, node->subject, node->otherwise,
                         node->items,     node->body,    node->target};
        for (int i = 0; i < COUNT_OF(parts); i++) {
            Scope inner = {scope->heap, scope->tree, parts[i],
                           node->kind == NODE_MACRO ? parts[i] : scope->frame, scope};
            TRY(parts[i] && parts[i]->kind == NODE_SCOPE ? resolve_scope(&inner)
                                                         : place_names(scope, parts[i]));
        }
    }
    return OK;
}

static Status resolve_scope(const Scope *scope) {
    Node *node = scope->node;
    for (const Node *target = node->items; target; target = target->next)
        note_target(scope, target, START_BOUND);
    for (const Node *parameter = node->items; parameter; parameter = parameter->next)
        note_mentions(scope, parameter->subject, false);
    note_mentions(scope, node->body, false);
    note_mentions(scope, node->subject, false);
    TRY(place_names(scope, node->items));
    TRY(place_names(scope, node->body));
    return place_names(scope, node->subject);
}

Status scopes_resolve(Heap *heap, Tree *tree) {
    TRY(resolve_scope(&(Scope){heap, tree, tree->root, tree->root, NULL}));
    return heap_check(heap);
}
