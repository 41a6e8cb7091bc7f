/* A conversation as one template's variables, with a number for each part of it that the rendered
 * text can be traced to. */
#pragma once

#include "data/chat/conversation.h"
#include "data/chat/jinja/jinja.h"

/* How a message with tool calls says that it has no text. */
typedef enum { BLANK_NULL, BLANK_EMPTY, BLANK_MISSING, BLANK_COUNT } Blank;

enum { REASONING_KEY_COUNT = 3 };
extern const char *const reasoning_keys[REASONING_KEY_COUNT];

/* How a template wants what can be said in several ways with one meaning. Zeroed, it takes messages
 * as they come. */
typedef struct {
    bool wants_parts;          /* a content is a list of one text part */
    bool wants_json_arguments; /* a call's are a string */
    bool lacks_developer;      /* that role is "system" */
    bool lacks_calls;
    bool fails_on[BLANK_COUNT];
    const char *reasoning_key; /* or NULL */
} Dialect;

typedef struct {
    char *source;
    Jinja *jinja;
    const json_t *variables; /* the special tokens, and those of --template-var */
    int64_t now;
    Dialect dialect;
} ChatTemplate;

typedef enum { PART_CONTENT, PART_REASONING, PART_CALL, PART_ARGUMENTS, PART_TOOL } PartKind;

enum { NO_MESSAGE = -1 };

/* Roles, names and ids are no parts: they count as the template's text. */
typedef struct {
    PartKind kind;
    int64_t message;    /* NO_MESSAGE for a tool */
    int64_t index;      /* of a call in its message, or of a tool */
    const String *text; /* of a content or reasoning that is a string */
    int64_t bytes;      /* of that without the white space around it; else 1, or 0 if it is empty */
} Part;

/* One thread's. */
typedef struct {
    const ChatTemplate *template;
    const Conversation *conversation;
    int64_t count; /* of messages */
    Part *parts;   /* the tools, and then by message; a part's origin is its place plus one */
    int64_t part_count;

    Heap heap;
    List messages, variables;
    int64_t bytes;
} Dialogue;

/* The template and the conversation must outlive it. Free it even if this fails. */
Status dialogue_make(const ChatTemplate *template, const Conversation *conversation,
                     Dialogue *dialogue);
void dialogue_free(Dialogue *dialogue);

const char *dialogue_role(const Dialogue *dialogue, int64_t message);
bool dialogue_is_answer(const Dialogue *dialogue, int64_t message);
bool dialogue_has_calls(const Dialogue *dialogue, int64_t message);

/* Renders the first `count` messages, with the generation prompt if `prompts`. */
Status dialogue_render(Dialogue *dialogue, int64_t count, bool prompts, Rendering *rendering);

/* Whether the name is of a variable that only the conversation may give. */
bool dialogue_owns_variable(const char *name);
