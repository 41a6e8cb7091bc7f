/* Which TurnLayout a tokenizer's template amounts to.
 *
 * Models spell the same template in many ways, so it is known by what it does. It is run on trial
 * conversations; the first two show its settings, and all must then come out as layout_render() has
 * them. */
#pragma once

#include "data/chat/layout.h"

#define TEMPLATE_KEY "chat_template"
/* In transformers it wins over chat_template.jinja. */
#define DEFAULT_TEMPLATE_NAME TEMPLATES_FOLDER "/default.jinja"

/* A `style` other than CHAT_AUTO, or a tokenizer that has a layout's tokens and no template, gives
 * the plain form. Free the chat even if this fails. */
Status chat_template_open(const Tokenizer *tokenizer, const TokenizerFiles *files, ChatStyle style,
                          TurnLayout *chat);

/* The template's text, which the caller frees; NULL if there is none. */
Status chat_template_source(const TokenizerFiles *files, char **source);
