/* Models in the Hugging Face cache, by the names that they have on the hub. Nothing is downloaded.
 *
 * The cache is the first of $HF_HUB_CACHE, $HF_HOME/hub, $XDG_CACHE_HOME/huggingface/hub and
 * ~/.cache/huggingface/hub whose variable is set. */
#pragma once

#include "base/path.h"
#include "data/tokenizer/tokenizer.h"

/* Whether `name` has the form owner/model. So has many a path: try it as one first. */
bool hub_is_name(const char *name);

/* The snapshot of the model's main branch, which holds only the files that were downloaded. If
 * there is none, the failure is ERROR_INPUT and gives the command that downloads it. */
Status hub_find(const char *name, Path *folder);

/* As tokenizer_load(), which also takes a model's name on the hub. */
Status tokenizer_find(const char *name, TokenizerFiles *files, Tokenizer **tokenizer);
