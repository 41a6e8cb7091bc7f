#include "data/chat/jinja/jinja.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/chat/jinja/library/globals.h"
#include "data/chat/jinja/statements.h"
#include "data/chat/jinja/syntax/parser.h"
#include "data/chat/jinja/syntax/scopes.h"

/* Nothing is freed during a rendering, so the memory is the sum of all that it ever makes. */
enum { BASE_STEPS = 100 * 1000 * 1000, STEPS_PER_INPUT_BYTE = 16 };
enum { BASE_BYTES = 256 << 20, BYTES_PER_INPUT_BYTE = 32 };

struct Jinja {
    Heap heap;
    Tree tree;
};

Status jinja_parse(const char *source, int64_t bytes, Jinja **jinja) {
    *jinja = NULL;
    if (bytes > JINJA_MAX_SOURCE_BYTES)
        return fail(ERROR_INPUT, "it is longer than 1 MiB");
    Jinja *parsed = NEW(Jinja, 1);
    parsed->heap = heap_with_limits(BASE_BYTES, BASE_STEPS);
    Status status = parser_run(&parsed->heap, source, bytes, &parsed->tree.root);
    if (status == OK)
        status = scopes_resolve(&parsed->heap, &parsed->tree);
    if (status == OK)
        *jinja = parsed;
    else
        jinja_free(parsed);
    return status;
}

void jinja_free(Jinja *jinja) {
    if (jinja)
        heap_free(&jinja->heap);
    free(jinja);
}

bool jinja_reads(const Jinja *jinja, const char *name) {
    for (int64_t i = 0; i < jinja->tree.globals.count; i++)
        if (string_equals(jinja->tree.globals.items[i].string, name))
            return true;
    return false;
}

Status jinja_render(const Jinja *jinja, const JinjaInput *input, Rendering *rendering) {
    *rendering =
        (Rendering){.heap = heap_with_limits(BASE_BYTES + BYTES_PER_INPUT_BYTE * input->bytes,
                                             BASE_STEPS + STEPS_PER_INPUT_BYTE * input->bytes)};
    Heap *heap = &rendering->heap;
    const List *names = &jinja->tree.globals;
    Object *globals = HEAP_NEW(heap, Object, names->count);
    for (int64_t i = 0; i < names->count; i++) {
        globals[i] = dict_get(heap, input->variables, names->items[i]);
        if (globals[i].kind == KIND_ABSENT)
            globals[i] = global_named(heap, names->items[i].string->data, input->now);
    }
    Machine machine = {.heap = heap, .globals = globals};
    Builder output = {.heap = heap};
    Status status = statements_run(&machine, jinja->tree.root, &output);
    rendering->text = *builder_finish(&output).string;
    rendering->pass_ends = machine.pass_ends;
    return status == OK ? heap_check(heap) : error_context(status, "line %d", machine.failed_line);
}
