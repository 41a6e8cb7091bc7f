#include "data/chat/jinja/machine.h"

#include "data/chat/jinja/values/sequences.h"

Frame *machine_new_frame(Machine *machine, const Node *scope, Frame *outer) {
    Frame *frame =
        heap_take(machine->heap, (int64_t)sizeof *frame + scope->slots * (int64_t)sizeof(Object));
    frame->outer = outer;
    for (int i = 0; i < scope->slots; i++)
        frame->slots[i] = object_undefined(NULL);
    return frame;
}

void machine_enter(Machine *machine, const Node *scope) {
    int count = 0;
    for (const Variable *variable = scope->variables; variable;
         variable = variable->next, count++) {
        Object *slot = &machine->frame->slots[variable->slot];
        if (variable->start == START_GLOBAL)
            *slot = machine->globals[variable->global];
        else if (variable->start == START_OUTER)
            *slot = *machine_slot(machine, variable->outer);
        else if (variable->start == START_UNDEFINED)
            *slot = object_undefined(variable->name->data);
    }
    heap_spend(machine->heap, 1 + count / 8);
}

Status machine_assign(Machine *machine, const Node *target, Object value) {
    if (target->kind == NODE_NAME) {
        *machine_slot(machine, target->place) = value;
        return OK;
    }
    if (target->kind == NODE_ATTRIBUTE) {
        Object holder = *machine_slot(machine, target->subject->place);
        if (holder.kind != KIND_NAMESPACE)
            return object_refuse(holder, "given an attribute");
        dict_set(machine->heap, holder.list, target->value, value);
        return OK;
    }
    List items;
    TRY(sequence_items(machine->heap, value, &items));
    const Node *part = target->items;
    int64_t used = 0;
    for (; part && used < items.count; part = part->next)
        TRY(machine_assign(machine, part, items.items[used++]));
    return part || used < items.count
               ? fail(ERROR_INPUT, "there are too %s values to unpack", part ? "few" : "many")
               : OK;
}
