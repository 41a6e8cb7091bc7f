#include "data/chat/splitting.h"

#include <stdlib.h>

#include "base/numbers.h"

/* A rendering, and the ranges that have been picked in it. */
typedef struct {
    Trace trace;
    Range *ranges;
    int64_t count;
} Host;

/* An answer in the whole rendering: its range, and the pieces from `first` to before `after`. */
typedef struct {
    Range range;
    int64_t first, after;
    char unused_prompt; /* the first byte of the generation prompt that the rendering lacks, or NUL
                         */
} Placed;

typedef struct {
    Dialogue *dialogue;
    const TurnMarkers *markers;
    TrainOn train_on;
    Host whole;    /* with TRAIN_ON_ALL its ranges are those that are not trained on */
    Host shorter;  /* the last that was split off */
    bool is_plain; /* the whole shows every part in full and in order, and none is of a tool */
    Placed precedent;
    Examples *examples;
} Splitter;

static int compare_starts(const void *one, const void *other) {
    int64_t difference = ((const Range *)one)->start - ((const Range *)other)->start;
    return (difference > 0) - (difference < 0);
}

static void host_pick(Host *host, Range range) {
    if (range.end > range.start)
        APPEND(host->ranges, host->count) = range;
}

static void host_free(Host *host) {
    trace_free(&host->trace);
    free(host->ranges);
    *host = (Host){0};
}

/* With `inverted`, all but the ranges is trained on. */
static void host_emit(Host *host, bool inverted, Examples *examples) {
    if (!host->trace.text || (host->count == 0 && !inverted))
        return;
    Marked marked = {0};
    text_add(&marked.text, host->trace.text, host->trace.bytes);
    if (inverted)
        APPEND(marked.marks, marked.mark_count) = 0;
    if (host->count > 0)
        qsort(host->ranges, (size_t)host->count, sizeof(Range), compare_starts);
    for (int64_t i = 0; i < host->count;) {
        Range range = host->ranges[i];
        for (; i < host->count && host->ranges[i].start <= range.end; i++)
            range.end = max64(range.end, host->ranges[i].end);
        APPEND(marked.marks, marked.mark_count) = range.start;
        APPEND(marked.marks, marked.mark_count) = range.end;
    }
    APPEND(examples->items, examples->count) = marked;
}

static bool is_plain(const Trace *whole) {
    const Dialogue *dialogue = whole->dialogue;
    for (int64_t i = 0; i < dialogue->part_count; i++)
        if (dialogue->parts[i].kind > PART_REASONING || whole->shown[i] != dialogue->parts[i].bytes)
            return false;
    for (int64_t i = 1; i < whole->piece_count; i++)
        if (trace_message(whole, i) < trace_message(whole, i - 1))
            return false;
    return true;
}

/* The message's pieces in a plain rendering, if both of its neighbours have some too. */
static bool find_pieces(const Trace *whole, int64_t message, Placed *placed) {
    int64_t low = 0, high = whole->piece_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (trace_message(whole, middle) < message)
            low = middle + 1;
        else
            high = middle;
    }
    while (high < whole->piece_count && trace_message(whole, high) == message)
        high++;
    *placed = (Placed){.first = low, .after = high};
    return low > 0 && low < high && high < whole->piece_count &&
           trace_message(whole, low - 1) == message - 1 &&
           trace_message(whole, high) == message + 1;
}

/* Whether the same text comes before each of two pieces. */
static bool gaps_are_equal(const Trace *trace, int64_t one, int64_t other) {
    const Span *pieces = trace->pieces;
    int64_t bytes = pieces[one].start - pieces[one - 1].end;
    return bytes == pieces[other].start - pieces[other - 1].end &&
           trace_has_at(trace, pieces[one - 1].end, trace->text + pieces[other - 1].end, bytes);
}

/* An answer with the same text around it as one that was placed is cut alike. That saves two
 * renderings a turn, which would make a long chat's cost grow as its square. */
static bool follow_precedent(const Splitter *splitter, int64_t message, Range *range) {
    const Trace *whole = &splitter->whole.trace;
    const Placed *known = &splitter->precedent;
    Placed own;
    if (known->first == 0 || !find_pieces(whole, message, &own) ||
        !gaps_are_equal(whole, own.first, known->first) ||
        !gaps_are_equal(whole, own.after, known->after))
        return false;
    const Span *pieces = whole->pieces;
    /* This answer's own text may begin with the rest of the prompt, such as a <think>. */
    if (whole->text[pieces[own.first].start] == known->unused_prompt)
        return false;
    *range = (Range){known->range.start - pieces[known->first].start + pieces[own.first].start,
                     known->range.end - pieces[known->after].start + pieces[own.after].start};
    return true;
}

static void note_precedent(Splitter *splitter, const Answer *answer, Range range) {
    const Trace *whole = &splitter->whole.trace, *prompt = &answer->prompt;
    Placed placed;
    if (!splitter->is_plain || prompt->piece_count == 0 ||
        !find_pieces(whole, answer->message, &placed) ||
        range.start > whole->pieces[placed.first].start)
        return;
    int64_t lead = range.start - whole->pieces[placed.first - 1].end;
    int64_t unused = prompt->pieces[prompt->piece_count - 1].end + lead;
    placed.range = range;
    placed.unused_prompt = unused < prompt->bytes ? prompt->text[unused] : '\0';
    splitter->precedent = placed;
}

/* Mistral's templates give the system prompt only to a user's message that is the last. */
static Status emit_after_prompt(Splitter *splitter, const Answer *answer) {
    if (!answer->prompt.text)
        return trace_check_context(answer->own, answer->message);
    TRY(trace_check_context(&answer->prompt, answer->message));
    host_emit(&splitter->shorter, false, splitter->examples);
    host_free(&splitter->shorter);
    Marked marked = {0};
    text_add(&marked.text, answer->prompt.text, answer->prompt.bytes);
    marked_toggle(&marked);
    text_add(&marked.text, answer->own->text + answer->range.start,
             answer->range.end - answer->range.start);
    marked_toggle(&marked);
    APPEND(splitter->examples->items, splitter->examples->count) = marked;
    return OK;
}

static void pick_answer(Splitter *splitter, Range range) {
    if (splitter->train_on != TRAIN_ON_ALL)
        host_pick(&splitter->whole, range);
}

static Status train_answer(Splitter *splitter, int64_t message) {
    Status status;
    Answer answer;
    Range range;
    Host *shorter = &splitter->shorter;
    if (follow_precedent(splitter, message, &range)) {
        pick_answer(splitter, range);
        return OK;
    }
    TRY_OR_DONE(answer_find(splitter->dialogue, splitter->markers, &splitter->whole.trace, message,
                            &answer));
    TRY_OR_DONE(trace_check_message(answer.own, message, &splitter->examples->omissions));
    bool lacks_tools = trace_omits_tools(answer.own);
    bool only_prompt_has_tools =
        lacks_tools && answer.prompt.text && !trace_omits_tools(&answer.prompt);
    if (lacks_tools && !only_prompt_has_tools)
        splitter->examples->omissions |= 1U << OMITS_TOOLS;
    if (trace_check_context(answer.own, message) != OK || only_prompt_has_tools) {
        status = emit_after_prompt(splitter, &answer);
    } else if (answer_place(&answer, splitter->markers, &splitter->whole.trace, &range)) {
        pick_answer(splitter, range);
        note_precedent(splitter, &answer, range);
    } else if (shorter->trace.text &&
               answer_place(&answer, splitter->markers, &shorter->trace, &range)) {
        host_pick(shorter, range);
    } else {
        host_emit(shorter, false, splitter->examples);
        host_free(shorter);
        shorter->trace = answer.last;
        answer.last = (Trace){0};
        host_pick(shorter, answer.range);
    }
done:
    answer_free(&answer);
    return status;
}

/* Picks the message's own text in the whole rendering, and the closer if that follows. */
static void pick_text(Splitter *splitter, int64_t message) {
    const Trace *whole = &splitter->whole.trace;
    const String *text = &whole->rendering.text;
    const char *closer = splitter->markers->closer;
    int64_t bytes = (int64_t)strlen(closer);
    for (const Span *span = text->spans; span && span < text->spans + text->span_count; span++)
        if (splitter->dialogue->parts[span->origin - 1].message == message) {
            bool is_closed = trace_has_at(whole, span->end, closer, bytes);
            host_pick(&splitter->whole, (Range){span->start, span->end + (is_closed ? bytes : 0)});
        }
}

/* For TRAIN_ON_ALL. */
static void leave_out(Splitter *splitter, int64_t message, bool is_answer) {
    Answer answer = {0};
    Range range;
    const Trace *whole = &splitter->whole.trace;
    if (is_answer &&
        answer_find(splitter->dialogue, splitter->markers, whole, message, &answer) == OK &&
        answer_place(&answer, splitter->markers, whole, &range))
        host_pick(&splitter->whole, range);
    else
        pick_text(splitter, message);
    answer_free(&answer);
}

static Status pick_messages(Splitter *splitter) {
    const Dialogue *dialogue = splitter->dialogue;
    const Trained *marks = dialogue->conversation->trained;
    bool all = splitter->train_on == TRAIN_ON_ALL, has_later_answer = false;
    if (all)
        TRY(trace_check_context(&splitter->whole.trace, dialogue->count));
    for (int64_t i = dialogue->count - 1; i >= 0; i--) {
        bool is_answer = dialogue_is_answer(dialogue, i);
        bool by_rule =
            all || (is_answer && (splitter->train_on != TRAIN_ON_LAST || !has_later_answer));
        bool is_trained =
            marks && marks[i] != TRAINED_BY_RULE ? marks[i] == TRAINED_ALWAYS : by_rule;
        has_later_answer |= is_answer;
        if (is_trained && is_answer) {
            TRY(train_answer(splitter, i));
        } else if (is_trained && !all) {
            TRY(trace_check_context(&splitter->whole.trace, i));
            TRY(trace_check_message(&splitter->whole.trace, i, &splitter->examples->omissions));
            pick_text(splitter, i);
        } else if (!is_trained && all) {
            leave_out(splitter, i, is_answer);
        }
    }
    return OK;
}

Status splitting_run(Dialogue *dialogue, const TurnMarkers *markers, TrainOn train_on,
                     Examples *examples) {
    Status status;
    int64_t before = examples->count;
    Splitter splitter = {dialogue, markers, train_on, .examples = examples};
    TRY_OR_DONE(trace_make(dialogue, dialogue->count, false, &splitter.whole.trace));
    splitter.is_plain = is_plain(&splitter.whole.trace);
    TRY_OR_DONE(pick_messages(&splitter));
    host_emit(&splitter.shorter, false, examples);
    for (int64_t i = before, j = examples->count - 1; i < j; i++, j--) {
        Marked later = examples->items[i];
        examples->items[i] = examples->items[j];
        examples->items[j] = later;
    }
    host_emit(&splitter.whole, train_on == TRAIN_ON_ALL, examples);
done:
    host_free(&splitter.whole);
    host_free(&splitter.shorter);
    return status;
}
