#include "data/chat/jinja.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "data/chat/jinja_expression.h"

enum { MAX_STEPS = 1 << 18, TEXT = 't', OUTPUT = '{', STATEMENT = '%', COMMENT = '#' };

typedef struct {
    char kind;
    const char *start, *end;
} Node;

typedef struct {
    Node *nodes;
    int64_t count, steps;
    Expression expression;
    Text *output;
    bool raised;
} Renderer;

static const char *find_tag(const char *at, const char *end) {
    while (at < end && !(at[0] == '{' && at[1] && strchr("{%#", at[1])))
        at++;
    return at;
}

/* The closing pair of a tag, or NULL. */
static const char *find_close(const char *at, const char *end, char kind) {
    for (char quote = '\0'; at + 1 < end; at++) {
        if (quote && *at == '\\')
            at++;
        else if (quote)
            quote = *at == quote ? '\0' : quote;
        else if (at[0] == (kind == OUTPUT ? '}' : kind) && at[1] == '}')
            return at;
        else if (kind != COMMENT && (*at == '\'' || *at == '"'))
            quote = *at;
    }
    return NULL;
}

/* A dash takes all the space on its side. Without one, a statement or a comment takes its
 * indentation and the newline after it. */
static const char *text_end(const char *source, const char *start, const char *tag) {
    const char *end = tag;
    while (end > start && isspace((unsigned char)end[-1]) && (tag[2] == '-' || end[-1] != '\n'))
        end--;
    return tag[2] == '-' || (tag[1] != OUTPUT && (end == source || end[-1] == '\n')) ? end : tag;
}

static Status split(const char *source, Renderer *renderer) {
    const char *end = source + strlen(source);
    end -= end > source && end[-1] == '\n';
    for (const char *at = source; at < end;) {
        const char *tag = find_tag(at, end);
        APPEND(renderer->nodes, renderer->count) =
            (Node){TEXT, at, tag < end ? text_end(source, at, tag) : end};
        if (tag == end)
            break;
        const char *start = tag + 2 + (tag[2] == '-'), *close = find_close(start, end, tag[1]);
        if (!close)
            return fail(ERROR_INPUT, "a tag is not closed");
        bool strips = close > start && close[-1] == '-';
        APPEND(renderer->nodes, renderer->count) = (Node){tag[1], start, close - strips};
        at = close + 2;
        at += strips ? strspn(at, " \t\r\n") : tag[1] != OUTPUT && *at == '\n';
    }
    return OK;
}

/* Points the expression at a node, and takes `keyword` if it is a statement that begins so. */
static bool enter(Renderer *renderer, int64_t at, const char *keyword) {
    const Node *node = &renderer->nodes[at];
    renderer->expression.at = node->start;
    renderer->expression.end = node->end;
    renderer->steps++;
    return node->kind == STATEMENT && expression_accept(&renderer->expression, keyword);
}

static Status unsupported(const Renderer *renderer, int64_t at) {
    const Node *node = &renderer->nodes[at];
    const char *start = node->start + strspn(node->start, " ");
    int64_t bytes = min64(node->end - start, min64((int64_t)strcspn(start, "\r\n"), 60));
    return fail(ERROR_INPUT, "it does more than that, at \"%.*s\"", (int)max64(bytes, 0), start);
}

/* Evaluates the rest of the node. */
static Status evaluate(Renderer *renderer, int64_t at, json_t **value) {
    Expression *expression = &renderer->expression;
    *value = expression_evaluate(expression);
    if (renderer->nodes[at].kind == OUTPUT)
        *value = expression_text(expression, *value);
    if (expression->malformed ||
        expression->at + strspn(expression->at, " \t\r\n") < expression->end)
        return unsupported(renderer, at);
    renderer->raised = *value == expression->raised;
    return expression_is_fault(expression, *value) ? unsupported(renderer, at) : OK;
}

/* Moves to the next elif, else or end of the block that `*at` opens or carries on. */
static Status next_branch(Renderer *renderer, int64_t *at, int64_t end) {
    for (int64_t depth = 0; ++*at < end;) {
        if (enter(renderer, *at, "if") || enter(renderer, *at, "for"))
            depth++;
        else if (enter(renderer, *at, "endif") || enter(renderer, *at, "endfor")
                     ? depth-- == 0
                     : depth == 0 && (enter(renderer, *at, "elif") || enter(renderer, *at, "else")))
            return OK;
    }
    return fail(ERROR_INPUT, "a block is not closed");
}

static Status run(Renderer *renderer, int64_t at, int64_t end, int depth);

static Status run_if(Renderer *renderer, int64_t *at, int64_t end, int depth) {
    for (bool chosen = false; !enter(renderer, *at, "endif");) {
        int64_t start = *at;
        json_t *condition = json_true();
        if (!chosen && (enter(renderer, start, "if") || enter(renderer, start, "elif")))
            TRY(evaluate(renderer, start, &condition));
        TRY(next_branch(renderer, at, end));
        if (!chosen && expression_is_true(condition))
            TRY(run(renderer, start + 1, *at, depth + 1));
        chosen |= expression_is_true(condition);
    }
    return OK;
}

/* What a turn of the loop sets is gone after it. */
static Status run_for(Renderer *renderer, int64_t *at, int64_t end, int depth) {
    Expression *expression = &renderer->expression;
    int64_t start = *at;
    json_t *list, *outer = expression->scope;
    const char *name = expression_name(expression);
    if (!name || !expression_accept(expression, "in"))
        return unsupported(renderer, start);
    TRY(evaluate(renderer, start, &list));
    TRY(next_branch(renderer, at, end));
    if (!json_is_array(list) || !enter(renderer, *at, "endfor"))
        return unsupported(renderer, start);
    Status status = OK;
    for (int i = 0, count = (int)json_array_size(list); i < count && status == OK; i++) {
        expression->scope = json_copy(outer);
        json_object_set(expression->scope, name, json_array_get(list, (size_t)i));
        json_object_set_new(expression->scope, "loop",
                            json_pack("{s:i, s:i, s:i, s:i, s:i, s:b, s:b, s:O*, s:O*}", "index",
                                      i + 1, "index0", i, "revindex", count - i, "revindex0",
                                      count - i - 1, "length", count, "first", i == 0, "last",
                                      i == count - 1, "previtem",
                                      json_array_get(list, (size_t)i - 1), "nextitem",
                                      json_array_get(list, (size_t)i + 1)));
        status = run(renderer, start + 1, *at, depth + 1);
        json_decref(expression->scope);
    }
    expression->scope = outer;
    return status;
}

static Status run_set(Renderer *renderer, int64_t at) {
    json_t *value;
    const char *name = expression_name(&renderer->expression);
    if (!name || !expression_accept(&renderer->expression, "="))
        return unsupported(renderer, at);
    TRY(evaluate(renderer, at, &value));
    json_incref(value);
    json_object_del(renderer->expression.scope, name);
    json_object_set_new(renderer->expression.scope, name, value);
    return OK;
}

static Status run(Renderer *renderer, int64_t at, int64_t end, int depth) {
    for (;; at++) {
        if (++renderer->steps > MAX_STEPS || depth > JINJA_MAX_DEPTH ||
            renderer->output->bytes > JINJA_MAX_TEXT)
            return fail(ERROR_INPUT, "it is too long or too deeply nested");
        if (at == end)
            return OK;
        const Node *node = &renderer->nodes[at];
        json_t *value;
        if (enter(renderer, at, "if")) {
            TRY(run_if(renderer, &at, end, depth));
        } else if (enter(renderer, at, "for")) {
            TRY(run_for(renderer, &at, end, depth));
        } else if (enter(renderer, at, "set")) {
            TRY(run_set(renderer, at));
        } else if (node->kind == TEXT) {
            text_add(renderer->output, node->start, node->end - node->start);
        } else if (node->kind == OUTPUT) {
            TRY(evaluate(renderer, at, &value));
            text_add(renderer->output, json_string_value(value),
                     (int64_t)json_string_length(value));
        } else if (node->kind == STATEMENT && !enter(renderer, at, "generation") &&
                   !enter(renderer, at, "endgeneration")) {
            return unsupported(renderer, at);
        }
    }
}

Status jinja_render(const char *source, const json_t *variables, Text *output, bool *raised) {
    Renderer renderer = {.expression = {.scope = json_deep_copy(variables),
                                        .kept = json_array(),
                                        .unsupported = json_real(0),
                                        .raised = json_real(0)},
                         .output = output};
    Expression *expression = &renderer.expression;
    json_object_set_new(expression->scope, "strftime_now", json_true());
    text_add(output, "", 0);
    Status status = split(source, &renderer);
    if (status == OK)
        status = run(&renderer, 0, renderer.count, 0);
    *raised = renderer.raised;
    json_t *owned[] = {expression->scope, expression->kept, expression->unsupported,
                       expression->raised};
    for (int i = 0; i < COUNT_OF(owned); i++)
        json_decref(owned[i]);
    free(renderer.nodes);
    return status;
}
