/* The text side of generation: a prompt and its continuation as ids, printed to standard output as
 * they come. Special tokens are printed too, except those of the template and the one that ends. */
#pragma once

#include "checkpoint/source.h"
#include "data/chat/chat.h"
#include "data/tokenizer/decoder.h"

typedef struct {
    const char *prompt;
    const char *tokenizer; /* NULL for the model's own */
    bool chat;             /* the prompt is a user's message */
    const char *system;    /* a message before it, or NULL */
    ChatSettings chat_settings;
} PromptSettings;

typedef struct {
    Ids ids;         /* all so far; never empty */
    int32_t classes; /* ids below this are both the model's and the tokenizer's */

    Tokenizer *tokenizer;
    Ids ends;
    int64_t hidden; /* ids at the start that are not printed: a template's, or all of a chat's */
    TextDecoder decoder;
    Text text;
} TextStream;

/* Call it before source_close_weights(), and close it even if this fails. */
Status text_stream_open(const ModelSource *source, const PromptSettings *settings,
                        TextStream *stream);
void text_stream_close(TextStream *stream);

void text_stream_print_prompt(TextStream *stream);
/* Adds and prints the token, unless it is one that ends a text, which gives false. */
bool text_stream_add(TextStream *stream, int32_t id);
/* Prints what an unfinished character left, and a newline. */
void text_stream_end(TextStream *stream);
