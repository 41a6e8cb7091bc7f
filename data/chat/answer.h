/* Where one message of the assistant lies in a rendering: what the model would generate.
 *
 * Two renderings define it. The prompt has the messages before it and the generation prompt; the
 * answer begins where that ends. Its own rendering has it as the last message; it ends with the
 * pass of the template's loop that wrote it, less white space. All offsets are measured from the
 * traced pieces, so no text of the conversation is ever searched for. */
#pragma once

#include "data/chat/trace.h"

typedef struct {
    int64_t start, end;
} Range;

/* The template's text around a plain answer. Each is "" if there is none, or it is not known. */
typedef struct {
    char *opener; /* the generation prompt */
    char *closer;
    char *inner_closer;      /* in its place before a user's message, if that ends a turn as well */
    char *inner_call_closer; /* before a tool's, where there is no closer */
    char *end_of_text;
} TurnMarkers;

/* Zeroed, it can be freed. */
typedef struct {
    int64_t message;
    Trace prompt; /* zeroed if there is none: the template refuses it, or no message comes first */
    Trace last;
    const Trace *own;    /* `last`, or the whole conversation's */
    int64_t first_piece; /* in `own` */
    Range range;         /* in `own` */
} Answer;

/* `whole` has all the messages. It stands in for the answer's own rendering where the template
 * refuses that, as Qwen 3.5's does a greeting before any question. Free the answer even if this
 * fails. */
Status answer_find(Dialogue *dialogue, const TurnMarkers *markers, const Trace *whole,
                   int64_t message, Answer *answer);
void answer_free(Answer *answer);

/* Finds it in a rendering of more messages. That fails, with false, unless the rendering shows the
 * same parts up to the answer's end, and ends the turn as well. Only the template's text between
 * the parts may differ, as where Qwen3 drops an empty <think>. */
bool answer_place(const Answer *answer, const TurnMarkers *markers, const Trace *host,
                  Range *range);

/* Where the pass of the template's loop ends that wrote up to `at`; -1 if no pass did. */
int64_t answer_pass_end(const Trace *trace, int64_t at);
