#include "data/chat/jinja/statements.h"

#include "data/chat/jinja/evaluator.h"
#include "data/chat/jinja/values/printing.h"
#include "data/chat/jinja/values/sequences.h"

static Status execute(Machine *machine, const Node *node);

static Status capture(Machine *machine, const Node *statements, Object *text) {
    Builder own = {.heap = machine->heap}, *outer = machine->output;
    machine->output = &own;
    Status status = execute(machine, statements);
    machine->output = outer;
    *text = builder_finish(&own);
    return status;
}

static Status execute_if(Machine *machine, const Node *node) {
    for (const Node *branch = node->items; branch; branch = branch->next) {
        Object verdict = object_boolean(true);
        if (branch->condition)
            TRY(evaluate(machine, branch->condition, &verdict));
        if (object_is_true(verdict))
            return execute(machine, branch->body);
    }
    return OK;
}

/* `completed` says whether any pass ran to the end of the body. */
static Status execute_passes(Machine *machine, const Node *scope, Loop *loop, bool *completed) {
    for (;; loop->index++) {
        TRY(evaluate_loop_items(machine, loop, loop->index + 1));
        TRY(heap_check(machine->heap));
        if (loop->index == loop->items.count)
            return OK;
        machine_enter(machine, scope);
        TRY(machine_assign(machine, scope->items, loop->items.items[loop->index]));
        *machine_slot(machine, scope->items->next->place) =
            (Object){.kind = KIND_LOOP, .loop = loop};
        int64_t before = machine->root_output->bytes;
        TRY(execute(machine, scope->body));
        if (machine->loops == 1 && machine->root_output->bytes > before)
            list_add(machine->heap, &machine->pass_ends,
                     object_integer(machine->root_output->bytes));
        NodeKind jump = machine->jump;
        machine->jump = 0;
        *completed |= !jump;
        if (jump == NODE_BREAK)
            return OK;
    }
}

static Status execute_for(Machine *machine, const Node *node) {
    Object source;
    bool completed = false;
    Loop *loop = HEAP_NEW(machine->heap, Loop, 1);
    *loop = (Loop){.filter = node->condition, .frame = machine->frame};
    TRY(evaluate(machine, node->subject, &source));
    TRY(sequence_begin(machine->heap, source, loop->filter ? &loop->source : &loop->items));
    machine->loops++;
    TRY(execute_passes(machine, node->body, loop, &completed));
    machine->loops--;
    if (loop->index == loop->items.count) {
        loop->index -= loop->index > 0;
        if (source.kind == KIND_GENERATOR)
            source.list->state = GENERATOR_SPENT;
    }
    if (completed || !node->otherwise)
        return OK;
    machine_enter(machine, node->otherwise);
    return execute(machine, node->otherwise->body);
}

static Status execute_with(Machine *machine, const Node *node) {
    machine_enter(machine, node->body);
    const Node *target = node->body->items;
    for (const Node *item = node->items; item; item = item->next, target = target->next) {
        Object value;
        TRY(evaluate(machine, item, &value));
        TRY(machine_assign(machine, target, value));
    }
    return execute(machine, node->body->body);
}

static Status execute_one(Machine *machine, const Node *node) {
    Object value;
    switch (node->kind) {
    case NODE_OUTPUT:
        TRY(evaluate(machine, node->subject, &value));
        return print_plain(machine->output, value);
    case NODE_IF: return execute_if(machine, node);
    case NODE_FOR: return execute_for(machine, node);
    case NODE_WITH: return execute_with(machine, node);
    case NODE_SET:
        TRY(evaluate(machine, node->subject, &value));
        return machine_assign(machine, node->target, value);
    case NODE_MACRO: {
        Macro *macro = HEAP_NEW(machine->heap, Macro, 1);
        *macro = (Macro){node, machine->frame};
        return machine_assign(machine, node->target, (Object){.kind = KIND_MACRO, .macro = macro});
    }
    default: machine->jump = node->kind; return OK;
    }
}

static Status execute(Machine *machine, const Node *node) {
    Heap *heap = machine->heap;
    for (; node && !machine->jump; node = node->next) {
        if (!heap_enter(heap))
            return machine_blame(machine, node, heap_failure(heap));
        Status status = execute_one(machine, node);
        heap_leave(heap);
        TRY(machine_blame(machine, node, heap->trouble ? heap_failure(heap) : status));
    }
    return OK;
}

Status statements_run(Machine *machine, const Node *root, Builder *output) {
    machine->capture = capture;
    machine->output = machine->root_output = output;
    machine->frame = machine_new_frame(machine, root, NULL);
    machine_enter(machine, root);
    return execute(machine, root->body);
}
