/* The flags that say how rows are read. One that has changed nothing is an error. */
#pragma once

#include "data/chat/chat_settings.h"

/* The texts are the caller's. */
typedef struct {
    const char *field; /* may be NULL */
    Names columns;     /* each FIELD=COLUMN */
    bool as_chat;      /* a prompt and a completion that are strings go through the template */
    bool pairs;        /* every row is a pair of preferences, whatever else it has */
    ChatSettings chat;
} RowFlags;

/* `effects` are those of documents/effects.h, over all that the flags were given for. */
Status row_flags_check(const RowFlags *flags, uint64_t effects);
