/* The text of a chat template: one of the tokenizer's, a built-in one, or a file's. The caller
 * frees each text. */
#pragma once

#include "data/tokenizer/tokenizer.h"

#define TEMPLATE_KEY "chat_template"
#define DEFAULT_TEMPLATE "default"
/* transformers takes it for a conversation that has tools. */
#define TOOL_TEMPLATE "tool_use"

/* The tokenizer's template of that name, with SPELT_NUL for U+0000; NULL if it has none. */
Status template_source_named(const TokenizerFiles *files, const char *name, char **source);
/* Whether any template is a file of its own, which hides all those in the configuration. */
bool template_sources_are_files(const TokenizerFiles *files);

typedef struct {
    char *source;
    char *tool_source; /* for conversations with tools; NULL if `source` is */
    char *described;   /* as chat_described() gives it */
    bool is_own;       /* they are what the tokenizer's files give unasked */
} TemplateChoice;

/* `name` is as --chat-template takes it, or NULL: then a tokenizer without a template has the
 * built-in one whose tokens it has. Free the choice even if this fails. */
Status template_choose(const Tokenizer *tokenizer, const TokenizerFiles *files, const char *name,
                       TemplateChoice *choice);
void template_choice_free(TemplateChoice *choice);
