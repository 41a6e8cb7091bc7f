#include "data/chat/answer.h"

#include "base/numbers.h"
#include "base/unicode.h"

static int64_t length_of(const char *text) {
    return (int64_t)strlen(text);
}

static int64_t end_of_pieces(const Trace *trace, int64_t count) {
    return count > 0 ? trace->pieces[count - 1].end : 0;
}

int64_t answer_pass_end(const Trace *trace, int64_t at) {
    const List *ends = &trace->rendering.pass_ends;
    for (int64_t i = 0; i < ends->count; i++)
        if (ends->items[i].integer >= at)
            return ends->items[i].integer;
    return -1;
}

/* Where the pass begins that wrote the byte at `at`. */
static int64_t pass_start(const Trace *trace, int64_t at) {
    const List *ends = &trace->rendering.pass_ends;
    for (int64_t i = ends->count - 1; i >= 0; i--)
        if (ends->items[i].integer <= at)
            return ends->items[i].integer;
    return 0;
}

/* How much of `wanted` the text has at `at`. Short of all, it stops by `limit`, and not inside a
 * character or a tag, as it would between <think> and </think>. */
static int64_t shared_bytes(const Trace *trace, int64_t at, int64_t limit, const char *wanted,
                            int64_t bytes) {
    if (trace_has_at(trace, at, wanted, bytes))
        return bytes;
    int64_t shared = 0;
    while (at + shared < limit && trace->text[at + shared] == wanted[shared])
        shared++;
    while (shared > 0 && utf8_continues(wanted[shared]))
        shared--;
    for (int64_t i = shared - 1; i >= 0 && !strchr(">] \n", wanted[i]); i--)
        if (wanted[i] == '<' || wanted[i] == '[')
            return i;
    return shared;
}

/* The answer's first piece is at `limit`, or the answer has none and ends there. A prompt that
 * parts from the text before the answer's own pass says nothing; then the last of the best matches
 * of the usual generation prompt decides. Gives -1 if there is none. */
static int64_t find_start(const Answer *answer, const TurnMarkers *markers, const Trace *trace,
                          int64_t limit) {
    const Trace *prompt = &answer->prompt;
    int64_t anchor = end_of_pieces(trace, answer->first_piece);
    int64_t pass = pass_start(trace, limit - (answer->first_piece == answer->own->piece_count));
    if (prompt->text) {
        int64_t from = end_of_pieces(prompt, prompt->piece_count), bytes = prompt->bytes - from;
        int64_t shared = shared_bytes(trace, anchor, limit, prompt->text + from, bytes);
        if (shared == bytes || anchor + shared >= max64(pass, anchor + 1))
            return anchor + shared;
    }
    int64_t best = 0, start = -1, bytes = length_of(markers->opener);
    for (int64_t at = anchor; at < limit; at++) {
        int64_t shared = shared_bytes(trace, at, limit, markers->opener, bytes);
        if (shared > 0 && shared >= best) {
            best = shared;
            start = at + shared;
        }
    }
    /* An answer may have no header, as where a template runs two of them together. */
    int64_t before =
        answer->first_piece > 0 ? trace_message(trace, answer->first_piece - 1) : NO_MESSAGE;
    bool goes_on = before != NO_MESSAGE && dialogue_is_answer(trace->dialogue, before);
    pass = max64(anchor, pass);
    return start < 0 && (goes_on || trace_after_spaces(trace, pass) == limit) ? pass : start;
}

/* After the first `part` between two places, or else -1. */
static int64_t after_first(const Trace *trace, int64_t from, int64_t to, const char *part) {
    const char *found =
        *part ? memmem(trace->text + from, (size_t)(to - from), part, strlen(part)) : NULL;
    return found ? found - trace->text + length_of(part) : -1;
}

/* `from` is after the answer's last piece. Some templates close the turn only after their loop, or
 * print nothing until then; others begin the next turn in the same pass. */
static int64_t find_end(const Trace *own, const TurnMarkers *markers, int64_t from,
                        int64_t pass_end) {
    int64_t limit = pass_end < 0 ? own->bytes : pass_end, bytes = limit - from;
    int64_t trimmed = utf8_trim(own->text + from, &bytes) - own->text + bytes;
    int64_t closed =
        pass_end < 0 || bytes == 0 ? after_first(own, from, own->bytes, markers->closer) : -1;
    if (closed < 0)
        closed = after_first(own, from, bytes == 0 ? own->bytes : limit, markers->end_of_text);
    return closed >= 0 ? closed : bytes == 0 ? from : trimmed;
}

static Status refuse_mask(const Answer *answer, const char *why) {
    return fail(ERROR_INPUT,
                "what the assistant generates in messages[%lld] cannot be told: the chat template "
                "%s. Give another --chat-template, or rows of input_ids and labels",
                (long long)answer->message, why);
}

/* With `is_last` false, `own` has later messages too. */
static Status measure(Answer *answer, const TurnMarkers *markers, bool is_last) {
    const Trace *own = answer->own;
    int64_t first = 0;
    while (first < own->piece_count && trace_message(own, first) != answer->message)
        first++;
    int64_t after = first;
    while (after < own->piece_count && trace_message(own, after) == answer->message)
        after++;
    for (int64_t i = after; i < own->piece_count; i++)
        if (is_last || trace_message(own, i) == answer->message)
            return refuse_mask(answer, "puts other text of the conversation after its start");
    if (!is_last && first == after)
        return refuse_mask(answer, "cannot end with it, and shows none of its text");
    answer->first_piece = first;
    const List *ends = &own->rendering.pass_ends;
    int64_t from = end_of_pieces(own, after), pass_end = answer_pass_end(own, from);
    if (first == after && pass_end >= 0)
        pass_end = ends->items[ends->count - 1].integer;
    int64_t limit = first < after ? own->pieces[first].start : pass_end < 0 ? own->bytes : pass_end;
    int64_t start = find_start(answer, markers, own, limit);
    if (start < 0)
        return refuse_mask(answer, "does not begin it with its generation prompt");
    from = max64(from, start);
    answer->range =
        (Range){start, find_end(own, markers, from, pass_end < 0 ? -1 : max64(pass_end, from))};
    return after < own->piece_count && answer->range.end > own->pieces[after].start
               ? refuse_mask(answer, "cannot end with it, and does not close it")
               : OK;
}

Status answer_find(Dialogue *dialogue, const TurnMarkers *markers, const Trace *whole,
                   int64_t message, Answer *answer) {
    *answer = (Answer){.message = message, .own = whole};
    bool is_last = message + 1 == dialogue->count;
    if (!is_last && trace_make(dialogue, message + 1, false, &answer->last) == OK) {
        answer->own = &answer->last;
        is_last = true;
    }
    if (message == 0 || trace_make(dialogue, message, true, &answer->prompt) != OK)
        trace_free(&answer->prompt);
    return measure(answer, markers, is_last);
}

void answer_free(Answer *answer) {
    trace_free(&answer->prompt);
    trace_free(&answer->last);
}

static bool shows_same_pieces(const Trace *own, const Trace *host) {
    if (host->piece_count < own->piece_count)
        return false;
    for (int64_t i = 0; i < own->piece_count; i++) {
        Span one = own->pieces[i], other = host->pieces[i];
        if (one.origin != other.origin || one.end - one.start != other.end - other.start)
            return false;
    }
    return true;
}

/* `tail` is what the answer has after its last piece. Gives -1 if the host has no such end. */
static int64_t place_end(const TurnMarkers *markers, const Trace *host, int64_t at,
                         const char *tail, int64_t bytes) {
    const char *others[] = {markers->inner_closer, markers->inner_call_closer};
    int64_t closer = length_of(markers->closer), kept = bytes - closer;
    bool is_same = trace_has_at(host, at, tail, bytes);
    if ((is_same && closer > 0) || kept < 0 ||
        memcmp(tail + kept, markers->closer, (size_t)closer) != 0 ||
        !trace_has_at(host, at, tail, kept))
        return is_same ? at + bytes : -1;
    int64_t next = trace_after_spaces(host, at + kept);
    for (int i = 0; i < COUNT_OF(others); i++)
        if (*others[i] && trace_has_at(host, next, others[i], length_of(others[i])))
            return next + length_of(others[i]);
    return is_same ? at + bytes : -1;
}

bool answer_place(const Answer *answer, const TurnMarkers *markers, const Trace *host,
                  Range *range) {
    const Trace *own = answer->own;
    *range = answer->range;
    if (host == own || !shows_same_pieces(own, host))
        return host == own;
    int64_t first = answer->first_piece, count = own->piece_count;
    int64_t own_anchor = end_of_pieces(own, first), anchor = end_of_pieces(host, first);
    int64_t lead = answer->range.start - own_anchor;
    /* Past an empty message the host may differ in ways that no piece shows. */
    bool is_anchored =
        first < count && first > 0 && trace_message(own, first - 1) == answer->message - 1;
    if (trace_has_at(host, anchor, own->text + own_anchor, lead))
        range->start = anchor + lead;
    else
        range->start =
            is_anchored ? find_start(answer, markers, host, host->pieces[first].start) : -1;
    if (range->start < 0)
        return false;
    int64_t from = max64(end_of_pieces(own, count), answer->range.start);
    int64_t at = max64(end_of_pieces(host, count), range->start);
    if (from < answer->range.end) {
        from = trace_after_spaces(own, from);
        at = trace_after_spaces(host, at);
    }
    range->end = place_end(markers, host, at, own->text + from, answer->range.end - from);
    return range->end >= 0 &&
           (count == host->piece_count || range->end <= host->pieces[count].start);
}
