#include "data/chat/probing.h"

#include <stdlib.h>

#include "base/unicode.h"
#include "data/tokenizer/encoder.h"

/* Every probe is a question, an answer, and perhaps a message after it. */
enum { ANSWER = 1 };

typedef struct {
    const Tokenizer *tokenizer;
    ChatTemplate *template;
    TurnMarkers *markers;
    json_t *tools;

    /* The last probe. */
    Conversation conversation;
    Dialogue dialogue;
    Trace whole;
    Answer answer;
} Prober;

static json_t *said(const char *role, const char *content) {
    return json_pack("{s:s, s:s}", "role", role, "content", content);
}

/* Mistral's templates want ids of nine letters and digits. */
static json_t *calls(Blank blank, int count) {
    json_t *message = json_pack("{s:s, s:[]}", "role", "assistant", "tool_calls");
    for (int i = 0; i < count; i++)
        json_array_append_new(json_object_get(message, "tool_calls"),
                              json_pack("{s:s, s:s, s:{s:s, s:{s:s}}}", "id",
                                        i ? "call00002" : "call00001", "type", "function",
                                        "function", "name", "look", "arguments", "at", "it"));
    if (blank != BLANK_MISSING)
        json_object_set_new(message, "content",
                            blank == BLANK_NULL ? json_null() : json_string(""));
    return message;
}

static json_t *tools(void) {
    return json_pack("[{s:s, s:{s:s, s:s, s:{s:s, s:{s:{s:s, s:s}}, s:[s]}}}]", "type", "function",
                     "function", "name", "look", "description", "Looks.", "parameters", "type",
                     "object", "properties", "at", "type", "string", "description", "What.",
                     "required", "at");
}

static void forget(Prober *prober) {
    answer_free(&prober->answer);
    trace_free(&prober->whole);
    dialogue_free(&prober->dialogue);
    json_decref((json_t *)prober->conversation.messages);
    prober->conversation.messages = NULL;
}

/* Releases the messages, of which `next` may be NULL. Says whether the answer came out in full. A
 * template may need tools, as one named tool_use does, or refuse them. */
static bool probe(Prober *prober, json_t *answer, json_t *next) {
    bool works = false;
    json_t *messages = json_pack("[o, o, o*]", said("user", "Why?"), answer, next);
    for (int attempt = 0; attempt < 2 && !works; attempt++) {
        unsigned omissions = 0;
        forget(prober);
        prober->conversation =
            (Conversation){json_incref(messages), .tools = attempt ? prober->tools : NULL};
        works =
            dialogue_make(prober->template, &prober->conversation, &prober->dialogue) == OK &&
            trace_make(&prober->dialogue, prober->dialogue.count, false, &prober->whole) == OK &&
            answer_find(&prober->dialogue, prober->markers, &prober->whole, ANSWER,
                        &prober->answer) == OK &&
            trace_check_message(prober->answer.own, ANSWER, &omissions) == OK && !omissions;
    }
    json_decref(messages);
    return works;
}

static int occurrences(const Answer *answer, const char *part) {
    int count = 0;
    for (int64_t at = answer->range.start; at + (int64_t)strlen(part) <= answer->range.end; at++)
        count += trace_has_at(answer->own, at, part, (int64_t)strlen(part));
    return count;
}

static json_t *reasoned(json_t *message) {
    json_object_set_new(message, reasoning_keys[0], json_string("Hm."));
    return message;
}

/* A template that prints a null or an object, as Python does, was not written for one. */
static bool takes_calls(Prober *prober) {
    Dialect *dialect = &prober->template->dialect;
    bool fails_on[BLANK_COUNT], any = false;
    for (Blank blank = 0; blank < BLANK_COUNT; blank++) {
        fails_on[blank] = !probe(prober, calls(blank, 1), NULL) ||
                          occurrences(&prober->answer, "None") > 0 ||
                          occurrences(&prober->answer, "{'at': 'it'}") > 0;
        any |= !fails_on[blank];
    }
    if (any)
        memcpy(dialect->fails_on, fails_on, sizeof fails_on);
    return any;
}

static void find_dialect(Prober *prober) {
    Dialect *dialect = &prober->template->dialect;
    const char *source = prober->template->source;
    dialect->lacks_developer = !strstr(source, "'developer'") && !strstr(source, "\"developer\"");
    if (!probe(prober, said("assistant", "So."), NULL)) {
        dialect->wants_parts = true;
        dialect->wants_parts = probe(prober, said("assistant", "So."), NULL);
    }
    if (!takes_calls(prober)) {
        dialect->wants_json_arguments = true;
        dialect->wants_json_arguments = takes_calls(prober);
        dialect->lacks_calls = !dialect->wants_json_arguments;
    }
    /* Gemma 4 shows reasoning only beside calls. */
    for (int i = 0; i < REASONING_KEY_COUNT && !dialect->reasoning_key; i++) {
        dialect->reasoning_key = reasoning_keys[i];
        if (!probe(prober, reasoned(said("assistant", "So.")), NULL) &&
            !probe(prober, reasoned(calls(BLANK_EMPTY, 1)), NULL))
            dialect->reasoning_key = NULL;
    }
}

static void set_marker(char **marker, const char *text, int64_t bytes) {
    free(*marker);
    *marker = memory_format("%.*s", (int)bytes, text);
}

static void set_trimmed(char **marker, const Trace *trace, int64_t start, int64_t end) {
    int64_t bytes = end > start ? end - start : 0;
    const char *text = utf8_trim(trace->text + start, &bytes);
    set_marker(marker, text, bytes);
}

/* The first or the last token of a text, if it is an added one; else NULL. */
static const char *added_token(const Tokenizer *tokenizer, const char *text, int64_t bytes,
                               bool last) {
    TextEncoder *encoder = text_encoder_create(tokenizer);
    Ids ids = {0};
    const char *found = NULL;
    bool encoded = text_encode(encoder, text, bytes, true, &ids) == OK;
    for (int64_t i = 0; encoded && i < ids.count && !found; i++) {
        const char *token = tokenizer_token(tokenizer, ids.items[last ? ids.count - 1 - i : i]);
        int64_t length = token ? (int64_t)strlen(token) : INT64_MAX;
        if (length <= bytes &&
            memcmp(last ? text + bytes - length : text, token, (size_t)length) == 0 &&
            tokenizer_is_added(tokenizer, token))
            found = token;
    }
    free(ids.items);
    text_encoder_destroy(encoder);
    return found;
}

static void set_next_token(const Prober *prober, char **marker, int64_t at) {
    const Trace *whole = &prober->whole;
    at = trace_after_spaces(whole, at);
    const char *token = added_token(prober->tokenizer, whole->text + at, whole->bytes - at, false);
    set_marker(marker, token ? token : "", token ? (int64_t)strlen(token) : 0);
}

static void find_opener(Prober *prober) {
    Trace unprompted;
    const Trace *prompt = &prober->answer.prompt;
    if (trace_make(&prober->dialogue, ANSWER, false, &unprompted) == OK &&
        prompt->piece_count > 0) {
        /* What follows the question's pass, or what prompting adds, or all after the question. */
        int64_t asked = prompt->pieces[prompt->piece_count - 1].end;
        int64_t start = answer_pass_end(prompt, asked);
        if (start < 0 && trace_has_at(prompt, 0, unprompted.text, unprompted.bytes))
            start = unprompted.bytes;
        start = start < 0 || start == prompt->bytes ? asked : start;
        set_marker(&prober->markers->opener, prompt->text + start, prompt->bytes - start);
    }
    trace_free(&unprompted);
}

/* GLM's templates have no closer: the model ends its turn by beginning the next. gpt-oss has an
 * inner one that also ends its reasoning, so a model must not learn to finish with that. */
static void find_closers(Prober *prober) {
    TurnMarkers *markers = prober->markers;
    const Answer *answer = &prober->answer;
    const Trace *whole = &prober->whole;
    if (!probe(prober, said("assistant", "So."), NULL))
        return;
    find_opener(prober);
    set_trimmed(&markers->closer, whole, whole->pieces[whole->piece_count - 1].end,
                answer->range.end);
    if (!probe(prober, said("assistant", "So."), said("user", "And?")) || whole->piece_count < 3)
        return;
    int64_t from = whole->pieces[whole->piece_count - 2].end, end = answer_pass_end(whole, from);
    if (end <= whole->pieces[whole->piece_count - 1].start)
        set_trimmed(&markers->inner_closer, whole, from, end);
    if (!*markers->inner_closer)
        set_next_token(prober, &markers->inner_closer, from);
    if (*markers->inner_closer && probe(prober, reasoned(said("assistant", "So.")), NULL) &&
        occurrences(answer, markers->inner_closer) >
            (strstr(markers->closer, markers->inner_closer) != NULL))
        set_marker(&markers->inner_closer, "", 0);
    Range range;
    json_t *reply = said("tool", "Fine.");
    json_object_update_new(reply,
                           json_pack("{s:s, s:s}", "name", "look", "tool_call_id", "call00001"));
    if (probe(prober, calls(BLANK_EMPTY, 1), reply) && !*markers->closer &&
        answer_place(answer, markers, whole, &range))
        set_next_token(prober, &markers->inner_call_closer, range.end);
}

static void add_stop(const Tokenizer *tokenizer, const char *token, Ids *stops) {
    int32_t id = token && *token ? tokenizer_id(tokenizer, token) : NO_TOKEN;
    if (id != NO_TOKEN && !ids_contain(stops, id))
        ids_add(stops, id);
}

static void add_last_token(const Tokenizer *tokenizer, const char *marker, Ids *stops) {
    add_stop(tokenizer, added_token(tokenizer, marker, (int64_t)strlen(marker), true), stops);
}

/* What ends a message of calls is no stop if it also stands between two of them. */
static void find_stops(Prober *prober, Ids *stops) {
    const Tokenizer *tokenizer = prober->tokenizer;
    const TurnMarkers *markers = prober->markers;
    const Answer *answer = &prober->answer;
    add_last_token(tokenizer, markers->closer, stops);
    add_last_token(tokenizer, markers->inner_closer, stops);
    add_last_token(tokenizer, markers->inner_call_closer, stops);
    if (stops->count == 0 || !*markers->closer ||
        (!probe(prober, calls(BLANK_EMPTY, 2), NULL) &&
         !probe(prober, calls(BLANK_EMPTY, 1), NULL)))
        return;
    const char *token = added_token(tokenizer, answer->own->text + answer->range.start,
                                    answer->range.end - answer->range.start, true);
    if (token && occurrences(answer, token) == 1)
        add_stop(tokenizer, token, stops);
}

void probing_run(const Tokenizer *tokenizer, const char *end_of_text, ChatTemplate *template,
                 TurnMarkers *markers, Ids *stops) {
    *markers = (TurnMarkers){.end_of_text = memory_format("%s", end_of_text ? end_of_text : "")};
    set_marker(&markers->opener, "", 0);
    set_marker(&markers->closer, "", 0);
    set_marker(&markers->inner_closer, "", 0);
    set_marker(&markers->inner_call_closer, "", 0);
    Prober prober = {tokenizer, template, markers, .tools = tools()};
    find_dialect(&prober);
    find_closers(&prober);
    find_stops(&prober, stops);
    forget(&prober);
    json_decref(prober.tools);
}

void probing_free_markers(TurnMarkers *markers) {
    free(markers->opener);
    free(markers->closer);
    free(markers->inner_closer);
    free(markers->inner_call_closer);
    free(markers->end_of_text);
    *markers = (TurnMarkers){0};
}
