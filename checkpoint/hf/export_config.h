/* An export's config.json: the model's settings, and every other key that the source's had. */
#pragma once

#include "checkpoint/sharded/saved_tokenizer.h"

#define CONFIG_NAME "config.json"

/* Release `json` even if this fails. */
Status export_config(const ModelConfig *config, const SavedTokenizer *saved, DType dtype,
                     json_t **json);

/* Whether the text is a config.json as an export wrote it. */
bool export_config_is_ours(const char *text);
