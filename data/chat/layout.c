#include "data/chat/layout.h"

#include <stdlib.h>

#include "base/unicode.h"

const ChatLayout chat_layouts[CHAT_STYLE_COUNT] = {
    [CHAT_CHATML] = {"ChatML", "<|im_start|>", "\n", "<|im_end|>", "\n", "", false},
    [CHAT_LLAMA3] = {"Llama 3", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "",
                     "<|begin_of_text|>", true},
};

const char *const chat_roles[SPEAKER_COUNT] = {"system", "user", "assistant"};

static void add(Marked *marked, const char *text) {
    text_add(&marked->text, text, (int64_t)strlen(text));
}

static void add_header(const TurnLayout *chat, Speaker speaker, Marked *marked) {
    add(marked, chat->layout->open);
    add(marked, chat_roles[speaker]);
    add(marked, chat->layout->close);
}

static void add_turn(const TurnLayout *chat, const char *prefix, Turn message, Marked *marked) {
    add_header(chat, message.speaker, marked);
    add(marked, prefix);
    if (message.trained)
        marked_toggle(marked);
    if (chat->trims)
        message.text = utf8_trim(message.text, &message.bytes);
    text_add(&marked->text, message.text, message.bytes);
    add(marked, chat->layout->end);
    if (message.trained)
        marked_toggle(marked);
    add(marked, chat->layout->after);
}

void layout_render(const TurnLayout *chat, const Turn *messages, int64_t count, bool prompts,
                   Marked *marked) {
    bool has_system = count > 0 && messages[0].speaker == SPEAKER_SYSTEM;
    add(marked, chat->begin);
    if (!has_system && chat->default_system)
        add_turn(chat, chat->default_system, (Turn){.speaker = SPEAKER_SYSTEM, .text = ""}, marked);
    for (int64_t i = 0; i < count; i++)
        add_turn(chat, i == 0 && has_system ? chat->system_prefix : "", messages[i], marked);
    if (prompts)
        add_header(chat, SPEAKER_ASSISTANT, marked);
}

void turn_layout_free(TurnLayout *chat) {
    free(chat->begin);
    free(chat->default_system);
    free(chat->system_prefix);
    *chat = (TurnLayout){0};
}
