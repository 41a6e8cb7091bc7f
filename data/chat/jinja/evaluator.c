#include "data/chat/jinja/evaluator.h"

#include "data/chat/jinja/library/members.h"
#include "data/chat/jinja/values/printing.h"
#include "data/chat/jinja/values/sequences.h"

Status evaluate_loop_items(Machine *machine, Loop *loop, int64_t count) {
    Status status = OK;
    Frame *caller = machine->frame;
    machine->frame = loop->frame;
    while (loop->filter && loop->items.count < count && loop->asked < loop->source.count) {
        Object item = loop->source.items[loop->asked++], verdict;
        machine_enter(machine, loop->filter);
        TRY_OR_DONE(machine_assign(machine, loop->filter->items, item));
        TRY_OR_DONE(evaluate(machine, loop->filter->subject, &verdict));
        /* Jinja's filter hands on what it has unpacked. */
        if (item.kind == KIND_LIST && loop->filter->items->kind == NODE_TUPLE)
            item.kind = KIND_TUPLE;
        if (object_is_true(verdict))
            list_add(machine->heap, &loop->items, item);
    }
done:
    machine->frame = caller;
    return status;
}

static Status cycle(const Call *call, Object *result) {
    const List *choices = &call->arguments->positional;
    if (choices->count == 0 || call->arguments->named.count > 0)
        return fail(ERROR_INPUT, "it takes the values to choose from");
    *result = choices->items[call->self.loop->index % choices->count];
    return OK;
}

static Status loop_member(Machine *machine, Object object, const String *name, Object *value) {
    static const Builtin cycling = {"cycle", cycle, .is_variadic = true};
    Loop *loop = object.loop;
    int64_t index = loop->index;
    if (string_equals(name, "index0") || string_equals(name, "index")) {
        *value = object_integer(index + string_equals(name, "index"));
    } else if (string_equals(name, "first")) {
        *value = object_boolean(index == 0);
    } else if (string_equals(name, "previtem")) {
        *value = index > 0 ? loop->items.items[index - 1] : object_undefined("previtem");
    } else if (string_equals(name, "last") || string_equals(name, "nextitem")) {
        TRY(evaluate_loop_items(machine, loop, index + 2));
        bool is_last = loop->items.count < index + 2;
        *value = string_equals(name, "last") ? object_boolean(is_last)
                 : is_last                   ? object_undefined("nextitem")
                                             : loop->items.items[index + 1];
    } else if (string_equals(name, "length") || string_equals(name, "revindex") ||
               string_equals(name, "revindex0")) {
        TRY(evaluate_loop_items(machine, loop, INT64_MAX));
        int64_t passed = *name->data == 'l' ? 0 : index + string_equals(name, "revindex0");
        *value = object_integer(loop->items.count - passed);
    } else if (string_equals(name, "depth0") || string_equals(name, "depth")) {
        *value = object_integer(string_equals(name, "depth"));
    } else if (string_equals(name, "cycle")) {
        *value = builtin_bound(machine->heap, "cycle", &cycling, object);
    } else {
        *value = string_equals(name, "changed")
                     ? builtin_bound(machine->heap, "changed", NULL, object)
                     : object_undefined(NULL);
    }
    return OK;
}

static Status evaluate_attribute(Machine *machine, const Node *node, Object *value) {
    Object subject;
    TRY(evaluate(machine, node->subject, &subject));
    if (subject.kind == KIND_LOOP)
        return loop_member(machine, subject, node->value.string, value);
    if (!node->is_plain_key || (subject.kind != KIND_DICT && subject.kind != KIND_NAMESPACE))
        return member_attribute(machine->heap, subject, node->value, value);
    *value = dict_get(machine->heap, subject.list, node->value);
    if (value->kind == KIND_ABSENT)
        *value = object_undefined(node_name(node));
    return OK;
}

static Status evaluate_subscript(Machine *machine, const Node *node, Object *value) {
    Object subject, keys[3] = {0}, *key = keys;
    TRY(evaluate(machine, node->subject, &subject));
    for (const Node *item = node->items; item; item = item->next)
        TRY(evaluate(machine, item, key++));
    if (node->kind == NODE_SLICE)
        return sequence_slice(machine->heap, subject, keys, value);
    return subject.kind == KIND_LOOP && keys->kind == KIND_STRING
               ? loop_member(machine, subject, keys->string, value)
               : member_item(machine->heap, subject, *keys, value);
}

static Status evaluate_container(Machine *machine, const Node *node, Kind kind, Object *value) {
    *value = object_container(machine->heap, kind);
    for (const Node *item = node->items; item; item = item->next) {
        Object first, second;
        TRY(evaluate(machine, item, &first));
        if (kind != KIND_DICT) {
            list_add(machine->heap, value->list, first);
            continue;
        }
        item = item->next;
        TRY(evaluate(machine, item, &second));
        TRY(object_check_hashable(machine->heap, first));
        dict_set(machine->heap, value->list, first, second);
    }
    return OK;
}

static Status add_named(Heap *heap, Object name, Object value, Arguments *arguments) {
    if (name.kind != KIND_STRING)
        return object_refuse(name, "an argument's name");
    if (dict_get(heap, &arguments->named, name).kind != KIND_ABSENT)
        return fail(ERROR_INPUT, "giving an argument twice is not supported");
    dict_set(heap, &arguments->named, name, value);
    return OK;
}

static Status add_unpacked(Heap *heap, NodeKind kind, Object value, Arguments *arguments) {
    List items;
    if (kind == NODE_UNPACK_NAMED) {
        if (value.kind != KIND_DICT)
            return object_refuse(value, "unpacked with **");
        for (int64_t i = 0; i < value.list->count; i += 2)
            TRY(add_named(heap, value.list->items[i], value.list->items[i + 1], arguments));
        return OK;
    }
    TRY(sequence_items(heap, value, &items));
    for (int64_t i = 0; i < items.count; i++)
        list_add(heap, &arguments->positional, items.items[i]);
    return OK;
}

static Status evaluate_arguments(Machine *machine, const Node *call, Arguments *arguments) {
    *arguments = (Arguments){0};
    for (const Node *item = call->items; item; item = item->next) {
        Object value;
        bool unpacks = item->kind == NODE_UNPACK || item->kind == NODE_UNPACK_NAMED;
        TRY(evaluate(machine, unpacks || item->kind == NODE_KEYWORD ? item->subject : item,
                     &value));
        if (unpacks)
            TRY(add_unpacked(machine->heap, item->kind, value, arguments));
        else if (item->kind == NODE_KEYWORD)
            TRY(add_named(machine->heap, item->value, value, arguments));
        else
            list_add(machine->heap, &arguments->positional, value);
    }
    return heap_check(machine->heap);
}

static Object argument_for(Heap *heap, const Arguments *arguments, const Node *parameter,
                           int64_t place) {
    return place < arguments->positional.count
               ? arguments->positional.items[place]
               : dict_get(heap, &arguments->named, parameter->value);
}

/* A default may use the other parameters. */
static Status bind_parameters(Machine *machine, const Node *macro, const Arguments *arguments) {
    int64_t place = 0, used = 0;
    for (const Node *name = macro->body->items; name; name = name->next) {
        Object given = argument_for(machine->heap, arguments, name, place++);
        used += given.kind != KIND_ABSENT;
        *machine_slot(machine, name->place) =
            given.kind != KIND_ABSENT ? given : object_undefined(node_name(name));
    }
    heap_spend(machine->heap, place);
    if (used < arguments->positional.count + arguments->named.count / 2)
        return fail(ERROR_INPUT, "the macro %.60s has no parameter for one of its arguments",
                    node_name(macro->target));
    place = 0;
    for (const Node *name = macro->body->items; name; name = name->next, place++) {
        Object fallback;
        if (!name->subject ||
            argument_for(machine->heap, arguments, name, place).kind != KIND_ABSENT)
            continue;
        TRY(evaluate(machine, name->subject, &fallback));
        *machine_slot(machine, name->place) = fallback;
    }
    return OK;
}

static Status call_macro(Machine *machine, const Macro *macro, const Arguments *arguments,
                         Object *value) {
    const Node *scope = macro->definition->body;
    Frame *caller = machine->frame;
    machine->frame = machine_new_frame(machine, scope, macro->outer);
    machine_enter(machine, scope);
    Status status = bind_parameters(machine, macro->definition, arguments);
    if (status == OK)
        status = machine->capture(machine, scope->body, value);
    machine->frame = caller;
    return status;
}

static Status evaluate_call(Machine *machine, const Node *node, Object *value) {
    Object callee;
    Arguments arguments;
    TRY(evaluate(machine, node->subject, &callee));
    TRY(evaluate_arguments(machine, node, &arguments));
    if (callee.kind == KIND_MACRO)
        return call_macro(machine, callee.macro, &arguments, value);
    if (callee.kind != KIND_FUNCTION)
        return object_refuse(callee, "called");
    const Function *function = callee.function;
    return function->builtin
               ? builtin_call(machine->heap, function->builtin, function->self, &arguments, value)
               : fail(ERROR_INPUT, "%s() is not supported", function->name);
}

/* A filter or a test. `captured` is what the first of a block's filters takes. */
static Status evaluate_filter(Machine *machine, const Node *node, const Object *captured,
                              Object *value) {
    Object subject = captured ? *captured : OBJECT_NONE;
    Arguments arguments;
    if (!node->builtin)
        return fail(ERROR_INPUT, "the %s %.60s is not supported",
                    node->kind == NODE_TEST ? "test" : "filter", node_name(node));
    if (node->subject)
        TRY(captured ? evaluate_filter(machine, node->subject, captured, &subject)
                     : evaluate(machine, node->subject, &subject));
    TRY(evaluate_arguments(machine, node, &arguments));
    return builtin_call(machine->heap, node->builtin, subject, &arguments, value);
}

static Status evaluate_capture(Machine *machine, const Node *scope, Object *value) {
    Object text;
    machine_enter(machine, scope);
    TRY(machine->capture(machine, scope->body, scope->subject ? &text : value));
    return scope->subject ? evaluate_filter(machine, scope->subject, &text, value) : OK;
}

static Status evaluate_unary(Machine *machine, const Node *node, Object *value) {
    TRY(evaluate(machine, node->subject, value));
    if (node->kind == NODE_NOT) {
        *value = object_boolean(!object_is_true(*value));
        return OK;
    }
    return object_is_number(*value)
               ? operator_apply(machine->heap, OPERATOR_MULTIPLY, *value,
                                object_integer(node->kind == NODE_MINUS ? -1 : 1), value)
               : object_refuse(*value, "given a sign");
}

static Status evaluate_logic(Machine *machine, const Node *node, Object *value) {
    const Node *item = node->items;
    do
        TRY(evaluate(machine, item, value));
    while (object_is_true(*value) == (node->kind == NODE_AND) && (item = item->next));
    return OK;
}

static bool is_plain_string(Object object) {
    return object.kind == KIND_STRING && !object.safe;
}

/* A run of strings is added up in one builder, so that each is copied once. */
static Status evaluate_arithmetic(Machine *machine, const Node *node, Object *value) {
    Builder sum = {0};
    TRY(evaluate(machine, node->items, value));
    for (const Node *item = node->items->next; item; item = item->next) {
        Object right;
        TRY(evaluate(machine, item, &right));
        bool appends =
            item->joined_by == OPERATOR_CONCATENATE ||
            (item->joined_by == OPERATOR_ADD && is_plain_string(right) && is_plain_string(*value));
        if (appends && !sum.heap) {
            sum.heap = machine->heap;
            TRY(print_plain(&sum, *value));
        } else if (!appends && sum.heap) {
            *value = builder_finish(&sum);
            sum = (Builder){0};
        }
        TRY(appends ? print_plain(&sum, right)
                    : operator_apply(machine->heap, item->joined_by, *value, right, value));
    }
    if (sum.heap)
        *value = builder_finish(&sum);
    return OK;
}

static Status evaluate_comparison(Machine *machine, const Node *node, Object *value) {
    Object left, right;
    TRY(evaluate(machine, node->items, &left));
    *value = object_boolean(true);
    for (const Node *item = node->items->next; item && value->integer; item = item->next) {
        TRY(evaluate(machine, item, &right));
        TRY(operator_apply(machine->heap, item->joined_by, left, right, value));
        left = right;
    }
    return OK;
}

static Status evaluate_conditional(Machine *machine, const Node *node, Object *value) {
    TRY(evaluate(machine, node->condition, value));
    const Node *chosen = object_is_true(*value) ? node->subject : node->otherwise;
    *value = object_undefined(NULL);
    return chosen ? evaluate(machine, chosen, value) : OK;
}

static Status evaluate_compound(Machine *machine, const Node *node, Object *value) {
    switch (node->kind) {
    case NODE_LIST: return evaluate_container(machine, node, KIND_LIST, value);
    case NODE_TUPLE: return evaluate_container(machine, node, KIND_TUPLE, value);
    case NODE_DICT: return evaluate_container(machine, node, KIND_DICT, value);
    case NODE_ATTRIBUTE: return evaluate_attribute(machine, node, value);
    case NODE_ITEM:
    case NODE_SLICE: return evaluate_subscript(machine, node, value);
    case NODE_CALL: return evaluate_call(machine, node, value);
    case NODE_FILTER:
    case NODE_TEST: return evaluate_filter(machine, node, NULL, value);
    case NODE_NOT:
    case NODE_PLUS:
    case NODE_MINUS: return evaluate_unary(machine, node, value);
    case NODE_AND:
    case NODE_OR: return evaluate_logic(machine, node, value);
    case NODE_ARITHMETIC: return evaluate_arithmetic(machine, node, value);
    case NODE_COMPARISON: return evaluate_comparison(machine, node, value);
    case NODE_CONDITIONAL: return evaluate_conditional(machine, node, value);
    default: return evaluate_capture(machine, node->body, value);
    }
}

Status evaluate(Machine *machine, const Node *node, Object *value) {
    Heap *heap = machine->heap;
    if (node->kind == NODE_LITERAL || node->kind == NODE_NAME) {
        *value = node->kind == NODE_NAME ? *machine_slot(machine, node->place) : node->value;
        heap->steps_left--;
        return OK;
    }
    *value = OBJECT_NONE;
    if (!heap_enter(heap))
        return machine_blame(machine, node, heap_failure(heap));
    Status status = evaluate_compound(machine, node, value);
    heap_leave(heap);
    return machine_blame(machine, node, heap->trouble ? heap_failure(heap) : status);
}
