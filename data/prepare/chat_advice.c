#include "data/prepare/chat_advice.h"

#include <stdlib.h>
#include <strings.h>

#include "base/path.h"
#include "data/chat/template_sources.h"
#include "data/corpus/json/field_names.h"

static Path flags_for(const Tokenizer *tokenizer, const char *name) {
    const char *const *chatml = NAMES("<|im_start|>", "<|im_end|>");
    const char *const *llama3 =
        NAMES("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>");
    const char *const *token = strcasecmp(name, "chatml") == 0   ? chatml
                               : strcasecmp(name, "llama3") == 0 ? llama3
                                                                 : NULL;
    Path flags = {""};
    for (; token && *token; token++)
        if (!tokenizer_is_added(tokenizer, *token))
            flags = path_format("%s --add-token %s", flags.text, shell_quoted(*token).text);
    return flags;
}

Status chat_advice_add(Status status, const Tokenizer *tokenizer, const TokenizerFiles *files,
                       const char *name) {
    if (status != ERROR_INPUT)
        return status;
    Path reason = path_format("%s", error_message()),
         flags = flags_for(tokenizer, name ? name : "chatml");
    if (name && flags.text[0])
        return fail(status,
                    "the tokenizer lacks tokens that --chat-template %s needs; give also:%s", name,
                    flags.text);
    char *own = NULL;
    bool has_none = !name && template_source_named(files, DEFAULT_TEMPLATE, &own) == OK && !own;
    free(own);
    return has_none
               ? fail(status, "%s. To teach a base model ChatML, give: --chat-template chatml%s",
                      reason.text, flags.text)
               : fail(status, "%s", reason.text);
}
