/* Learns a template's dialect, and how it ends a turn, by rendering a few small conversations. One
 * that the template refuses only leaves something unknown: each real conversation is checked by
 * itself. */
#pragma once

#include "data/chat/answer.h"
#include "data/tokenizer/tokenizer.h"

/* Sets the template's dialect and the markers, and adds the tokens at which generation is to stop,
 * the one that ends a plain answer first. `end_of_text` is the eos_token, or NULL. */
void probing_run(const Tokenizer *tokenizer, const char *end_of_text, ChatTemplate *template,
                 TurnMarkers *markers, Ids *stops);
void probing_free_markers(TurnMarkers *markers);
