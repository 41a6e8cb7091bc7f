#include "data/chat/chat.h"

#include <stdlib.h>
#include <time.h>
#include <xxhash.h>

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/chat/probing.h"
#include "data/chat/splitting.h"
#include "data/chat/template_sources.h"
#include "data/tokenizer/settings.h"

enum { FORM_DEFAULT, FORM_TOOLS, FORM_COUNT };

typedef struct {
    ChatTemplate template; /* zeroed if the tokenizer has no such template */
    TurnMarkers markers;
} Form;

struct Chat {
    TemplateChoice choice;
    Form forms[FORM_COUNT];
    json_t *variables;
    TrainOn train_on;
    Ids stops;
    char *caveat;
};

bool chat_reads(const Chat *chat, const char *name) {
    for (const Form *form = chat->forms; form < chat->forms + FORM_COUNT; form++)
        if (form->template.jinja && jinja_reads(form->template.jinja, name))
            return true;
    return false;
}

/* A token is a string, or an object with the string as its content. */
static Status add_special_tokens(const TokenizerFiles *files, json_t *variables) {
    TokenizerSettings settings;
    const char *name;
    json_t *token;
    Status status = settings_read(files, NULL, &settings);
    json_object_foreach(settings.named, name, token) {
        json_t *text = json_is_object(token) ? json_object_get(token, "content") : token;
        if (json_is_string(text))
            json_object_set(variables, name, text);
    }
    settings_free(&settings);
    return status;
}

static json_t *parse_value(const char *text) {
    json_t *value = strcmp(text, "True") == 0    ? json_true()
                    : strcmp(text, "False") == 0 ? json_false()
                    : strcmp(text, "None") == 0
                        ? json_null()
                        : json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    return value ? value : json_string(text);
}

static Status add_variable(const Chat *chat, const char *setting, json_t *given) {
    const char *equals = strchr(setting, '=');
    if (!equals || equals == setting || !utf8_is_valid(setting, (int64_t)strlen(setting)))
        return fail(ERROR_INPUT, "it takes KEY=VALUE, in UTF-8");
    Path name = path_format("%.*s", (int)(equals - setting), setting);
    if (dialogue_owns_variable(name.text))
        return fail(ERROR_INPUT, "that variable comes from the conversation");
    if (!chat_reads(chat, name.text))
        return fail(ERROR_INPUT, "the chat template never reads that variable");
    if (json_object_get(given, name.text))
        return fail(ERROR_INPUT, "that variable is given twice");
    json_object_set_new(given, name.text, parse_value(equals + 1));
    return OK;
}

static Status add_variables(const Chat *chat, const Names *settings) {
    Status status = OK;
    json_t *given = json_object();
    for (int i = 0; i < settings->count && status == OK; i++)
        status = error_context(add_variable(chat, settings->items[i], given),
                               "--template-var %.80s", settings->items[i]);
    json_object_update_new(chat->variables, given);
    return status;
}

static Status parse_form(const Chat *chat, const char *source, ChatDate date, Form *form) {
    int64_t bytes;
    struct tm midnight = {
        .tm_year = date.year - 1900, .tm_mon = date.month - 1, .tm_mday = date.day};
    form->template = (ChatTemplate){.source = json_python_bytes(source, &bytes),
                                    .variables = chat->variables,
                                    .now = timegm(&midnight)};
    return error_context(jinja_parse(form->template.source, bytes, &form->template.jinja),
                         "the chat template%s", form == chat->forms ? "" : " " TOOL_TEMPLATE);
}

static void probe_forms(const Tokenizer *tokenizer, Chat *chat) {
    const char *end = json_string_value(json_object_get(chat->variables, "eos_token"));
    for (Form *form = chat->forms; form < chat->forms + FORM_COUNT; form++)
        if (form->template.jinja)
            probing_run(tokenizer, end, &form->template, &form->markers, &chat->stops);
    const char *closer = chat->forms[FORM_DEFAULT].markers.closer;
    if (!*closer)
        chat->caveat = memory_format(
            "the chat template puts nothing after a conversation's last answer, so that answer "
            "does not teach the model to stop");
    else if (chat->stops.count == 0)
        chat->caveat = memory_format("the chat template ends an answer with %.60s, which is not a "
                                     "special token, so generation will not stop at it; "
                                     "--add-token makes it one",
                                     closer);
}

static Status fill(const Tokenizer *tokenizer, const TokenizerFiles *files,
                   const ChatSettings *settings, Chat *chat) {
    TRY(template_choose(tokenizer, files, settings->template_name, &chat->choice));
    TRY(parse_form(chat, chat->choice.source, settings->date, &chat->forms[FORM_DEFAULT]));
    if (chat->choice.tool_source)
        TRY(parse_form(chat, chat->choice.tool_source, settings->date, &chat->forms[FORM_TOOLS]));
    TRY(add_special_tokens(files, chat->variables));
    TRY(add_variables(chat, &settings->variables));
    probe_forms(tokenizer, chat);
    return OK;
}

Status chat_open(const Tokenizer *tokenizer, const TokenizerFiles *files,
                 const ChatSettings *settings, Chat **chat) {
    *chat = NEW(Chat, 1);
    **chat = (Chat){.variables = json_object(), .train_on = settings->train_on};
    Status status = fill(tokenizer, files, settings, *chat);
    if (status != OK) {
        chat_close(*chat);
        *chat = NULL;
    }
    return status;
}

void chat_close(Chat *chat) {
    if (!chat)
        return;
    for (Form *form = chat->forms; form < chat->forms + FORM_COUNT; form++) {
        jinja_free(form->template.jinja);
        free(form->template.source);
        probing_free_markers(&form->markers);
    }
    template_choice_free(&chat->choice);
    json_decref(chat->variables);
    free(chat->stops.items);
    free(chat->caveat);
    free(chat);
}

static const Form *form_for(const Chat *chat, const Conversation *conversation) {
    return &chat->forms[conversation->tools && chat->choice.tool_source ? FORM_TOOLS
                                                                        : FORM_DEFAULT];
}

Status chat_examples(const Chat *chat, const Conversation *conversation, Examples *examples) {
    const Form *form = form_for(chat, conversation);
    Dialogue dialogue;
    Status status = dialogue_make(&form->template, conversation, &dialogue);
    if (status == OK)
        status = splitting_run(&dialogue, &form->markers, chat->train_on, examples);
    dialogue_free(&dialogue);
    return status;
}

Status chat_prompt(const Chat *chat, const Conversation *conversation, Text *prompt) {
    Status status;
    Dialogue dialogue;
    Trace trace = {0};
    TRY_OR_DONE(dialogue_make(&form_for(chat, conversation)->template, conversation, &dialogue));
    TRY_OR_DONE(trace_make(&dialogue, dialogue.count, true, &trace));
    TRY_OR_DONE(trace_check_context(&trace, dialogue.count));
    text_add(prompt, trace.text, trace.bytes);
done:
    trace_free(&trace);
    dialogue_free(&dialogue);
    return status;
}

uint64_t chat_fingerprint(const Chat *chat) {
    int64_t numbers[] = {chat->train_on, chat_uses_date(chat) ? chat->forms->template.now : 0};
    char *variables = json_python_print(chat->variables);
    const char *texts[] = {chat->choice.source, chat->choice.tool_source, variables};
    uint64_t hash = XXH3_64bits(numbers, sizeof numbers);
    for (int i = 0; i < COUNT_OF(texts); i++)
        hash = XXH3_64bits_withSeed(texts[i], texts[i] ? strlen(texts[i]) : 0, hash);
    free(variables);
    return hash;
}

bool chat_uses_date(const Chat *chat) {
    return chat_reads(chat, "strftime_now");
}

const Ids *chat_stops(const Chat *chat) {
    return &chat->stops;
}

int32_t chat_end_of_turn(const Chat *chat) {
    return chat->stops.count > 0 ? chat->stops.items[0] : NO_TOKEN;
}

const char *chat_caveat(const Chat *chat) {
    return chat->caveat;
}

const char *chat_described(const Chat *chat) {
    return chat->choice.described;
}

const char *chat_replacement(const Chat *chat) {
    return chat->choice.is_own ? NULL : chat->choice.source;
}
