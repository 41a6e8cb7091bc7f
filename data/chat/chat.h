/* Conversations as text, by a model's own chat template; docs/chats.md is the user's side.
 *
 * A Chat never changes once open, so threads may share it. */
#pragma once

#include "data/chat/chat_settings.h"
#include "data/chat/conversation.h"
#include "data/chat/marked.h"

typedef struct Chat Chat;

/* The tokenizer must outlive the chat; the files and the settings need not. `*chat` is NULL if this
 * fails. */
Status chat_open(const Tokenizer *tokenizer, const TokenizerFiles *files,
                 const ChatSettings *settings, Chat **chat);
/* Takes NULL too. */
void chat_close(Chat *chat);

/* Adds the conversation's examples: none if nothing in it is to be trained on, and several where
 * the template rewrites earlier turns. A failure is the fault of this conversation alone. Free the
 * examples even then. */
Status chat_examples(const Chat *chat, const Conversation *conversation, Examples *examples);
/* Adds the text that ends where the assistant is to answer. */
Status chat_prompt(const Chat *chat, const Conversation *conversation, Text *prompt);

/* Of all but the tokenizer that decides the examples; of the date only if chat_uses_date(). */
uint64_t chat_fingerprint(const Chat *chat);
bool chat_uses_date(const Chat *chat);

/* Whether the template may read a variable of this name. */
bool chat_reads(const Chat *chat, const char *name);

/* The tokens that end the assistant's turn. The first is that of a plain answer, which the second
 * function gives, or NO_TOKEN if there is none. */
const Ids *chat_stops(const Chat *chat);
int32_t chat_end_of_turn(const Chat *chat);
/* Why a model that is tuned on these examples may not learn to stop, or NULL. */
const char *chat_caveat(const Chat *chat);
/* To follow "messages are laid out", as "by the tokenizer's template" does. */
const char *chat_described(const Chat *chat);
/* The template's text, or NULL if it is what the tokenizer's files give unasked. */
const char *chat_replacement(const Chat *chat);
