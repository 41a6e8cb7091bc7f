/* Conversations as text, in the two built-in layouts: ChatML and Llama 3's. */
#pragma once

#include "data/chat/marked.h"

typedef enum { CHAT_AUTO = -1, CHAT_CHATML, CHAT_LLAMA3, CHAT_STYLE_COUNT } ChatStyle;
typedef enum { SPEAKER_SYSTEM, SPEAKER_USER, SPEAKER_ASSISTANT, SPEAKER_COUNT } Speaker;

/* A turn is `open`, the role, `close`, the content, `end` and `after`. */
typedef struct {
    const char *name;
    const char *open, *close, *end, *after;
    const char *begin; /* before the conversation, in the plain form */
    bool trims;
} ChatLayout;

extern const ChatLayout chat_layouts[CHAT_STYLE_COUNT];
extern const char *const chat_roles[SPEAKER_COUNT];

/* A layout, with what one model's template adds to it. */
typedef struct {
    const ChatLayout *layout;
    char *begin;
    char *default_system; /* where the conversation opens with none; may be NULL */
    char *system_prefix;  /* before an opening system message */
    bool trims;           /* contents lose the space around them */
    bool built_in;        /* it is the layout's plain form, not read from a template */
    int32_t end_of_turn;
} TurnLayout;

typedef struct {
    Speaker speaker;
    const char *text;
    int64_t bytes;
    bool trained; /* with its end-of-turn token */
} Turn;

/* With `prompts`, the text ends where the assistant is to answer. */
void layout_render(const TurnLayout *chat, const Turn *messages, int64_t count, bool prompts,
                   Marked *marked);
void turn_layout_free(TurnLayout *chat);
