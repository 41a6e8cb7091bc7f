/* A conversation in the form that transformers' apply_chat_template() takes, and what of it is to
 * be trained on. */
#pragma once

#include "base/json.h"

/* What a row says about one of its messages. It wins over --train-on. */
typedef enum { TRAINED_BY_RULE, TRAINED_ALWAYS, TRAINED_NEVER } Trained;

/* It owns nothing, and nothing in it is changed by rendering. Strings are UTF-8, and may hold NUL.
 *
 * A message is an object with a "role" and a "content", which is a string, null or missing. It may
 * have "reasoning_content", "name", "tool_call_id" and "tool_calls": a list of {"id", "type",
 * "function": {"name", "arguments"}}, whose arguments are an object. Any other key reaches the
 * template as it is. */
typedef struct {
    const json_t *messages;
    const json_t *tools;     /* a list, or NULL */
    const json_t *variables; /* an object, or NULL; they win over --template-var */
    const Trained *trained;  /* [messages], or NULL for the rule alone */
} Conversation;

/* What a template may leave out of a conversation that is still worth training on, as transformers
 * would lay it out. */
typedef enum { OMITS_REASONING, OMITS_TEXT_BESIDE_CALL, OMITS_TOOLS, OMISSION_COUNT } Omission;
