#include "data/chat/chat_template.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/chat/jinja.h"

enum { MAX_TURNS = 8 };

#define REMEDY                                                                                     \
    "Give rows of input_ids and labels, made with apply_chat_template(), or choose a plain "       \
    "template with --chat-template chatml|llama3"

/* A letter a turn; a capital has no content. A template may refuse the odd ones. */
static const char *const usual_trials[] = {"u", "su", "ua", "sua", "uau", "suauaua", "uauaua"};
static const char *const odd_trials[] = {"uA", "Ua", "Sua", "a", "uua", "uaa", "uasua"};
static const char *const contents[MAX_TURNS] = {
    " \n[first] \n", "[second]", "\n\n[3]\n\n[c] ", "\t[Four]", "[5] ", " [6]", "[7]\n"};

typedef struct {
    const char *source;
    json_t *variables;
    Turn messages[MAX_TURNS];
    int count;
    Text text;
    bool raised;
} Trial;

static Status run_trial(Trial *trial, const char *turns, bool prompts) {
    json_t *list = json_array();
    for (trial->count = 0; turns[trial->count]; trial->count++) {
        char letter = turns[trial->count];
        Speaker speaker = strchr("sS", letter)   ? SPEAKER_SYSTEM
                          : strchr("uU", letter) ? SPEAKER_USER
                                                 : SPEAKER_ASSISTANT;
        const char *text = strchr("SUA", letter) ? "" : contents[trial->count];
        trial->messages[trial->count] = (Turn){speaker, text, (int64_t)strlen(text), false};
        json_array_append_new(
            list, json_pack("{s:s, s:s}", "role", chat_roles[speaker], "content", text));
    }
    json_object_set_new(trial->variables, "messages", list);
    json_object_set_new(trial->variables, "add_generation_prompt", json_boolean(prompts));
    trial->text.bytes = 0;
    return jinja_render(trial->source, trial->variables, &trial->text, &trial->raised);
}

static Status check_trial(Trial *trial, const TurnLayout *chat, const char *turns, bool may_raise) {
    for (int prompts = 0; prompts < 2; prompts++) {
        Status status = run_trial(trial, turns, prompts);
        if (status != OK)
            return may_raise && trial->raised ? OK : status;
        Marked own = {0};
        layout_render(chat, trial->messages, trial->count, prompts, &own);
        bool same = strcmp(own.text.data, trial->text.data) == 0;
        marked_free(&own);
        if (!same)
            return fail(ERROR_INPUT, "it has the tokens of %s, but lays messages out differently",
                        chat->layout->name);
    }
    return OK;
}

/* What follows the system's header, up to `end`; NULL if the text has no such thing. */
static char *system_text(const TurnLayout *chat, const char *text, const char *end) {
    char *header = memory_format("%ssystem%s", chat->layout->open, chat->layout->close);
    const char *start = strstr(text, header);
    start = start ? start + strlen(header) : NULL;
    free(header);
    const char *stop = start ? strstr(start, end) : NULL;
    return stop ? memory_format("%.*s", (int)(stop - start), start) : NULL;
}

static Status read_settings(Trial *trial, TurnLayout *chat) {
    TRY(run_trial(trial, "u", false));
    const char *text = trial->text.data, *first = strstr(text, chat->layout->open);
    chat->begin = memory_format("%.*s", first ? (int)(first - text) : 0, text);
    chat->default_system = system_text(chat, text, chat->layout->end);
    chat->trims = !strstr(text, contents[0]);
    TRY(run_trial(trial, "su", false));
    char *prefix = system_text(chat, trial->text.data, chat->trims ? "[first]" : contents[0]);
    chat->system_prefix = prefix ? prefix : memory_format("%s", "");
    return OK;
}

/* Special tokens are strings, or objects with the string as their content. */
static Status add_special_tokens(const TokenizerFiles *files, TokenizerFile file,
                                 json_t *variables) {
    static const char *const names[] = {"bos_token", "eos_token", "pad_token", "unk_token"};
    json_t *config;
    TRY(tokenizer_files_json(files, file, &config));
    for (int i = 0; i < COUNT_OF(names); i++) {
        json_t *value = json_object_get(config, names[i]);
        value = json_is_object(value) ? json_object_get(value, "content") : value;
        if (json_is_string(value))
            json_object_set(variables, names[i], value);
    }
    json_decref(config);
    return OK;
}

static Status recognise(const char *source, const TokenizerFiles *files, TurnLayout *chat) {
    for (int style = 0; style < CHAT_STYLE_COUNT; style++)
        if (strstr(source, chat_layouts[style].open))
            chat->layout = &chat_layouts[style];
    if (!chat->layout)
        return fail(ERROR_INPUT, "it has the tokens of neither");
    Status status;
    Trial trial = {.source = source, .variables = json_pack("{s:n, s:n}", "tools", "documents")};
    TRY_OR_DONE(add_special_tokens(files, FILE_SPECIAL_TOKENS, trial.variables));
    TRY_OR_DONE(add_special_tokens(files, FILE_TOKENIZER_CONFIG, trial.variables));
    TRY_OR_DONE(read_settings(&trial, chat));
    for (int i = 0; i < COUNT_OF(usual_trials); i++)
        TRY_OR_DONE(check_trial(&trial, chat, usual_trials[i], false));
    for (int i = 0; i < COUNT_OF(odd_trials); i++)
        TRY_OR_DONE(check_trial(&trial, chat, odd_trials[i], true));
done:
    json_decref(trial.variables);
    free(trial.text.data);
    return status;
}

static const char *family_of(const char *source) {
    static const char *const signs[][2] = {
        {"<<SYS>>", " (Llama 2's)"},       {"[INST]", " (Mistral's [INST])"},
        {"<start_of_turn>", " (Gemma's)"}, {"<|end|>", " (Phi-3's)"},
        {"<|user|>", " (Zephyr's)"},       {"<think>", " (with <think>, as Qwen3's)"},
        {"### Instruction", " (Alpaca's)"}};
    for (int i = 0; i < COUNT_OF(signs); i++)
        if (strstr(source, signs[i][0]))
            return signs[i][1];
    return "";
}

/* A configuration may list several by name. */
Status chat_template_source(const TokenizerFiles *files, char **source) {
    static const TokenizerFile places[] = {FILE_TOKENIZER_CONFIG, FILE_CHAT_TEMPLATE_JSON};
    const char *own = tokenizer_files_get(files, DEFAULT_TEMPLATE_NAME).data;
    own = own ? own : files->data[FILE_CHAT_TEMPLATE];
    *source = own ? memory_format("%s", own) : NULL;
    for (int i = 0; i < COUNT_OF(places) && !*source; i++) {
        json_t *config;
        TRY(tokenizer_files_json(files, places[i], &config));
        const json_t *value = json_present(config, TEMPLATE_KEY);
        const char *text = json_string_value(value);
        for (size_t j = 0; j < json_array_size(value); j++) {
            const json_t *entry = json_array_get(value, j);
            const char *name = json_string_value(json_object_get(entry, "name"));
            if (name && strcmp(name, "default") == 0)
                text = json_string_value(json_object_get(entry, "template"));
        }
        if (value)
            *source = memory_format("%s", text ? text : "");
        json_decref(config);
    }
    return OK;
}

static bool has_tokens(const Tokenizer *tokenizer, const ChatLayout *layout) {
    return tokenizer_is_added(tokenizer, layout->open) &&
           tokenizer_is_added(tokenizer, layout->end);
}

static Status take_plain(const Tokenizer *tokenizer, ChatStyle style, TurnLayout *chat) {
    for (int i = 0; i < CHAT_STYLE_COUNT && style == CHAT_AUTO; i++)
        if (has_tokens(tokenizer, &chat_layouts[i]))
            style = (ChatStyle)i;
    if (style == CHAT_AUTO)
        return fail(ERROR_INPUT,
                    "the tokenizer has no chat template, nor the tokens of ChatML or Llama 3. Use "
                    "one that has, or give rows of input_ids and labels");
    const ChatLayout *layout = &chat_layouts[style];
    *chat = (TurnLayout){.layout = layout,
                         .begin = memory_format("%s", layout->begin),
                         .system_prefix = memory_format("%s", ""),
                         .trims = layout->trims,
                         .built_in = true};
    return OK;
}

Status chat_template_open(const Tokenizer *tokenizer, const TokenizerFiles *files, ChatStyle style,
                          TurnLayout *chat) {
    char *source = NULL;
    *chat = (TurnLayout){0};
    if (style == CHAT_AUTO)
        TRY(chat_template_source(files, &source));
    Status status = source ? recognise(source, files, chat) : take_plain(tokenizer, style, chat);
    if (source && status != OK)
        status = fail(status,
                      "the tokenizer's chat template%s is not supported. ChatML and Llama 3 are, "
                      "and %s. " REMEDY,
                      family_of(source), error_message());
    free(source);
    TRY(status);
    chat->end_of_turn = tokenizer_id(tokenizer, chat->layout->end);
    if (chat->end_of_turn == NO_TOKEN || (chat->built_in && !has_tokens(tokenizer, chat->layout)))
        return fail(ERROR_INPUT, "the %s chat template needs the tokens %s and %s in the tokenizer",
                    chat->layout->name, chat->layout->open, chat->layout->end);
    return OK;
}
