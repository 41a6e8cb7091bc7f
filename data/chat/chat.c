#include "data/chat/chat.h"

#include <stdlib.h>
#include <xxhash.h>

#include "data/chat/chat_template.h"

struct Chat {
    TurnLayout layout;
    TrainOn train_on;
    char *described, *replacement;
};

static char *plain_source(const ChatLayout *layout) {
    return memory_format("%s{%% for turn in messages %%}%s{{ turn.role }}%s{{ turn.content%s }}%s%s"
                         "{%% endfor %%}{%% if add_generation_prompt %%}%sassistant%s{%% endif %%}",
                         layout->begin, layout->open, layout->close, layout->trims ? " | trim" : "",
                         layout->end, layout->after, layout->open, layout->close);
}

Status chat_open(const Tokenizer *tokenizer, const TokenizerFiles *files,
                 const ChatSettings *settings, Chat **opened) {
    const char *name = settings->template_name;
    *opened = NULL;
    if ((name && strcmp(name, "chatml") != 0 && strcmp(name, "llama3") != 0) ||
        settings->variables.count > 0)
        return fail(ERROR_INPUT, "--chat-template takes auto, chatml or llama3, and no variables");
    Chat *chat = NEW(Chat, 1);
    ChatStyle style = !name ? CHAT_AUTO : *name == 'c' ? CHAT_CHATML : CHAT_LLAMA3;
    Status status = chat_template_open(tokenizer, files, style, &chat->layout);
    if (status != OK) {
        chat_close(chat);
        return status;
    }
    chat->train_on = settings->train_on;
    chat->described = memory_format("%s %s template",
                                    chat->layout.built_in ? "in the plain" : "by the tokenizer's",
                                    chat->layout.layout->name);
    chat->replacement = chat->layout.built_in ? plain_source(chat->layout.layout) : NULL;
    *opened = chat;
    return OK;
}

void chat_close(Chat *chat) {
    if (!chat)
        return;
    turn_layout_free(&chat->layout);
    free(chat->described);
    free(chat->replacement);
    free(chat);
}

static Status read_turn(const json_t *message, Turn *turn) {
    const char *role = json_string_value(json_object_get(message, "role"));
    const json_t *content = json_object_get(message, "content");
    *turn = (Turn){0, json_string_value(content), (int64_t)json_string_length(content), false};
    while (role && turn->speaker < SPEAKER_COUNT && strcmp(role, chat_roles[turn->speaker]) != 0)
        turn->speaker++;
    if (!role || turn->speaker == SPEAKER_COUNT || !turn->text ||
        json_present(message, "tool_calls"))
        return fail(ERROR_INPUT, "only plain system, user and assistant messages are supported");
    return OK;
}

static Status render(const Chat *chat, const Conversation *conversation, bool prompts,
                     Marked *marked) {
    if (conversation->tools)
        return fail(ERROR_INPUT, "tools are not supported");
    Status status = OK;
    int64_t count = (int64_t)json_array_size(conversation->messages);
    Turn *turns = NEW(Turn, count);
    bool is_last = true;
    for (int64_t i = count - 1; i >= 0; i--) {
        TRY_OR_DONE(read_turn(json_array_get(conversation->messages, (size_t)i), &turns[i]));
        Trained trained = conversation->trained ? conversation->trained[i] : TRAINED_BY_RULE;
        bool answers = turns[i].speaker == SPEAKER_ASSISTANT;
        bool by_rule = chat->train_on == TRAIN_ON_ALL || (answers && (is_last || !chat->train_on));
        turns[i].trained = trained == TRAINED_BY_RULE ? by_rule : trained == TRAINED_ALWAYS;
        is_last &= !answers;
    }
    layout_render(&chat->layout, turns, count, prompts, marked);
done:
    free(turns);
    return status;
}

Status chat_examples(const Chat *chat, const Conversation *conversation, Examples *examples) {
    Marked marked = {0};
    Status status = render(chat, conversation, false, &marked);
    if (marked.mark_count > 0)
        APPEND(examples->items, examples->count) = marked;
    else
        marked_free(&marked);
    return status;
}

Status chat_prompt(const Chat *chat, const Conversation *conversation, Text *prompt) {
    Marked marked = {0};
    Status status = render(chat, conversation, true, &marked);
    text_add(prompt, marked.text.data, marked.text.bytes);
    marked_free(&marked);
    return status;
}

uint64_t chat_fingerprint(const Chat *chat) {
    const char *system = chat->layout.default_system ? chat->layout.default_system : "";
    return XXH3_64bits_withSeed(
        system, strlen(system),
        XXH3_64bits_withSeed(chat->described, strlen(chat->described), chat->train_on));
}

bool chat_uses_date(const Chat *chat) {
    return !chat->layout.built_in && strstr(chat->layout.system_prefix, "Today Date");
}

int32_t chat_end_of_turn(const Chat *chat) {
    return chat->layout.end_of_turn;
}

const char *chat_described(const Chat *chat) {
    return chat->described;
}

const char *chat_replacement(const Chat *chat) {
    return chat->replacement;
}
