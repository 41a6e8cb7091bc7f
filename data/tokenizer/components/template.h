/* Post-processors, of which only the template for a single text changes ids. */
#pragma once

#include "base/buffers.h"
#include "data/tokenizer/components/vocabulary.h"

/* The ids that the post-processor puts around a single text. Encoders leave them to the caller. */
typedef struct {
    Ids before, after;
} Template;

/* Reads tokenizer.json's "post_processor" into a zeroed Template. Free it even if this fails. */
Status template_read(const json_t *root, const Vocabulary *vocabulary, Template *template);
void template_free(Template *template);
