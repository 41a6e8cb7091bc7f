#include "data/chat/trace.h"

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/chat/jinja/values/strings.h"

enum { MAX_TAG_BYTES = 32 };

Status trace_make(Dialogue *dialogue, int64_t count, bool prompts, Trace *trace) {
    *trace = (Trace){.dialogue = dialogue};
    TRY(dialogue_render(dialogue, count, prompts, &trace->rendering));
    const String *text = &trace->rendering.text;
    trace->text = text->data;
    trace->bytes = text->bytes;
    trace->pieces = HEAP_NEW(&trace->rendering.heap, Span, text->span_count);
    trace->shown = HEAP_NEW(&trace->rendering.heap, int64_t, dialogue->part_count);
    memset(trace->shown, 0, (size_t)dialogue->part_count * sizeof *trace->shown);
    for (int64_t i = 0; i < text->span_count; i++) {
        Span span = text->spans[i];
        int64_t bytes = span.end - span.start;
        int64_t start = utf8_trim(text->data + span.start, &bytes) - text->data;
        if (bytes > 0)
            trace->pieces[trace->piece_count++] = (Span){start, start + bytes, span.origin};
        trace->shown[span.origin - 1] += bytes;
    }
    return OK;
}

void trace_free(Trace *trace) {
    heap_free(&trace->rendering.heap);
    *trace = (Trace){0};
}

bool trace_has_at(const Trace *trace, int64_t at, const char *wanted, int64_t bytes) {
    return bytes <= trace->bytes - at && memcmp(trace->text + at, wanted, (size_t)bytes) == 0;
}

int64_t trace_after_spaces(const Trace *trace, int64_t at) {
    for (int64_t next = at; at < trace->bytes && string_is_space(utf8_next(trace->text, &next));)
        at = next;
    return at;
}

static Status refuse_loss(const Trace *trace, int64_t place) {
    const Part *part = &trace->dialogue->parts[place];
    long long message = part->message, index = part->index;
    const char *share = trace->shown[place] > 0 ? "part of " : "";
    const char *remedy = "take that out of the data, or give a --chat-template that keeps it";
    if (part->kind == PART_TOOL)
        return fail(ERROR_INPUT, "the chat template leaves out tools[%lld]; %s", index, remedy);
    if (part->kind >= PART_CALL)
        return fail(
            ERROR_INPUT, "the chat template leaves out %stool_calls[%lld] of messages[%lld]; %s",
            part->kind == PART_ARGUMENTS ? "the arguments of " : "", index, message, remedy);
    return fail(
        ERROR_INPUT,
        "the chat template leaves out %sthe content of messages[%lld], whose role is %.40s; %s",
        share, message, dialogue_role(trace->dialogue, message), remedy);
}

Status trace_check_context(const Trace *trace, int64_t count) {
    const Dialogue *dialogue = trace->dialogue;
    for (int64_t i = 0; i < dialogue->part_count && dialogue->parts[i].message < count; i++) {
        const Part *part = &dialogue->parts[i];
        if (part->bytes > 0 && trace->shown[i] == 0 && part->kind != PART_REASONING &&
            (part->kind != PART_TOOL || dialogue->template->dialect.lacks_calls) &&
            (part->kind != PART_CONTENT || !dialogue_has_calls(dialogue, part->message)))
            return refuse_loss(trace, i);
    }
    return OK;
}

/* The bytes that say something: not white space, nor a tag such as </think> that the template's
 * source has, since it takes those out and writes its own. */
static int64_t meaningful_bytes(const char *source, const char *text, int64_t bytes) {
    int64_t count = 0;
    for (int64_t at = 0; at < bytes;) {
        int64_t start = at;
        const char *close = text[at] == '<'
                                ? memchr(text + at, '>', (size_t)min64(bytes - at, MAX_TAG_BYTES))
                                : NULL;
        if (close && memmem(source, strlen(source), text + at, (size_t)(close + 1 - text - at)))
            at = close + 1 - text;
        else if (!string_is_space(utf8_next(text, &at)))
            count += at - start;
    }
    return count;
}

static bool shows_all(const Trace *trace, int64_t place) {
    const Part *part = &trace->dialogue->parts[place];
    if (trace->shown[place] >= part->bytes || !part->text)
        return trace->shown[place] >= part->bytes;
    const char *source = trace->dialogue->template->source;
    int64_t missing = meaningful_bytes(source, part->text->data, part->text->bytes);
    for (const Span *piece = trace->pieces; piece < trace->pieces + trace->piece_count; piece++)
        if (piece->origin == place + 1)
            missing -=
                meaningful_bytes(source, trace->text + piece->start, piece->end - piece->start);
    return missing <= 0;
}

/* OMISSION_COUNT for a loss that cannot be borne. */
static Omission omission_of(const Trace *trace, int64_t place) {
    static const char end_of_reasoning[] = "</think>";
    const Part *part = &trace->dialogue->parts[place];
    if (part->kind == PART_REASONING)
        return OMITS_REASONING;
    if (part->kind != PART_CONTENT)
        return OMISSION_COUNT;
    if (dialogue_has_calls(trace->dialogue, part->message))
        return OMITS_TEXT_BESIDE_CALL;
    bool reasons = part->text && memmem(part->text->data, (size_t)part->text->bytes,
                                        end_of_reasoning, sizeof end_of_reasoning - 1);
    return reasons && trace->shown[place] > 0 ? OMITS_REASONING : OMISSION_COUNT;
}

Status trace_check_message(const Trace *trace, int64_t message, unsigned *omissions) {
    for (int64_t i = 0; i < trace->dialogue->part_count; i++) {
        const Part *part = &trace->dialogue->parts[i];
        if (part->message != message || shows_all(trace, i))
            continue;
        Omission omission = omission_of(trace, i);
        if (omission == OMISSION_COUNT)
            return refuse_loss(trace, i);
        *omissions |= 1U << omission;
    }
    return OK;
}

bool trace_omits_tools(const Trace *trace) {
    for (int64_t i = 0; i < trace->dialogue->part_count; i++)
        if (trace->dialogue->parts[i].kind == PART_TOOL && !shows_all(trace, i))
            return true;
    return false;
}
