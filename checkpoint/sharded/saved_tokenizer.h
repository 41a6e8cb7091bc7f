/* What goes with a model's weights from its source to an export: its tokenizer and its config.json.
 * A checkpoint has the tokenizer's files in a folder of their own, and their sizes and checksums
 * under the manifest's optional key "tokenizer". The configuration is under "source_config". */
#pragma once

#include "checkpoint/sharded/reader.h"
#include "data/tokenizer/files.h"

#define SOURCE_CONFIG_KEY "source_config"

/* Zeroed, it is no tokenizer. */
typedef struct {
    TokenizerFiles files;
    /* It came with the data, so the token ids in the model's configuration are not its own. */
    bool from_data;
    json_t *source_config; /* as it was before --model-set; NULL for a preset */
} SavedTokenizer;

/* Free the result even if this fails. Damage is ERROR_INPUT, with the file named. */
Status saved_tokenizer_from_checkpoint(const Checkpoint *checkpoint, SavedTokenizer *saved);
void saved_tokenizer_free(SavedTokenizer *saved);

/* Writes the files into a checkpoint's folder, and lists them in the manifest's `description`. */
Status saved_tokenizer_save(const SavedTokenizer *saved, const char *folder, json_t *description);
Status saved_tokenizer_verify(const Checkpoint *checkpoint);

/* Sets, in an object of config.json's keys, the special token ids that the tokenizer overrides. */
Status saved_tokenizer_token_ids(const SavedTokenizer *saved, json_t *config);
