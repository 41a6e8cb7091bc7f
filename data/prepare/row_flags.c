#include "data/prepare/row_flags.h"

#include <strings.h>

#include "data/corpus/json/columns.h"
#include "data/prepare/documents/effects.h"

#define NO_CHATS                                                                                   \
    "no conversation was read. Tokens keep the layout and the mask that they were prepared with, " \
    "and a prompt and a completion that are strings need --as-chat"

/* The two built-in templates have always been accepted beside any data. */
static bool may_be_idle(const char *name) {
    return !name || strcasecmp(name, "chatml") == 0 || strcasecmp(name, "llama3") == 0;
}

Status row_flags_check(const RowFlags *flags, uint64_t effects) {
    const ChatSettings *chat = &flags->chat;
    bool has_chats = effects & EFFECT_TEMPLATE;
    for (int i = 0; i < flags->columns.count && i < MAX_MAPPINGS; i++)
        if (!(effects & EFFECT_MAPPING(i)))
            return fail(
                ERROR_INPUT,
                "--column %s has no effect: no row has that column and a use for that field",
                flags->columns.items[i]);
    if (flags->as_chat && !(effects & EFFECT_AS_CHAT))
        return fail(ERROR_INPUT, "--as-chat has no effect: no row has a prompt and a completion "
                                 "that are strings");
    if (!has_chats && !may_be_idle(chat->template_name))
        return fail(ERROR_INPUT, "--chat-template has no effect: " NO_CHATS);
    if (!has_chats && chat->variables.count > 0)
        return fail(ERROR_INPUT, "--template-var has no effect: " NO_CHATS);
    if (chat->train_on != TRAIN_ON_ASSISTANT && !(effects & EFFECT_TRAIN_ON))
        return fail(ERROR_INPUT, "--train-on has no effect: %s",
                    has_chats ? "the messages say themselves whether they are trained on"
                              : NO_CHATS);
    return OK;
}
