/* A rendering of a dialogue's first messages, and which of their parts it shows. */
#pragma once

#include "data/chat/dialogue.h"

/* Zeroed, it can be freed. */
typedef struct {
    const Dialogue *dialogue;
    Rendering rendering;
    const char *text; /* without a NUL after it */
    int64_t bytes;
    /* The stretches that come from the dialogue, in order, without the white space around each,
     * which templates add and take as they please. None is empty. */
    Span *pieces;
    int64_t piece_count;
    int64_t *shown; /* [parts] the bytes of each one's pieces */
} Trace;

/* As dialogue_render(). Free the trace even if this fails. */
Status trace_make(Dialogue *dialogue, int64_t count, bool prompts, Trace *trace);
void trace_free(Trace *trace);

static inline int64_t trace_message(const Trace *trace, int64_t piece) {
    return trace->dialogue->parts[trace->pieces[piece].origin - 1].message;
}

/* Whether the text has `bytes` of `wanted` at `at`. */
bool trace_has_at(const Trace *trace, int64_t at, const char *wanted, int64_t bytes);
/* Where the white space from `at` on ends. */
int64_t trace_after_spaces(const Trace *trace, int64_t at);

/* Fails if the template has left out one of the first `count` messages or a call in it, or the
 * tools where it knows nothing of calls. It may shorten the messages, and drop the assistant's
 * reasoning and what that says beside a call. */
Status trace_check_context(const Trace *trace, int64_t count);
/* Fails if the template has left out any of the message's text or calls, but for what it adds to
 * `omissions`, which has a bit for each Omission. */
Status trace_check_message(const Trace *trace, int64_t message, unsigned *omissions);
bool trace_omits_tools(const Trace *trace);
