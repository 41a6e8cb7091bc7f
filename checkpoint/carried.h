/* What goes with a model's weights from its source to an export: its tokenizer and its config.json.
 * A checkpoint has the tokenizer's files in a folder of their own, and their sizes and checksums
 * under the manifest's optional key "tokenizer". The configuration is under "source_config". */
#pragma once

#include "base/tokenizer_files.h"
#include "checkpoint/source.h"

/* Zeroed, it is no tokenizer. */
typedef struct {
    TokenizerFiles files;
    /* It came with the data, so the token ids in the model's configuration are not its own. */
    bool from_data;
    json_t *source_config; /* as it was before --model-set; NULL for a preset */
} Carried;

/* Free the result even if these fail. Damage is ERROR_INPUT, with the file named. Call the second
 * before source_close_weights(); fresh weights carry no tokenizer. */
Status carried_from_checkpoint(const Checkpoint *checkpoint, Carried *carried);
Status carried_from_source(const ModelSource *source, Carried *carried);
void carried_free(Carried *carried);

/* Writes the files into a checkpoint's folder, and lists them in the manifest's `description`. */
Status carried_save(const Carried *carried, const char *folder, json_t *description);
Status carried_verify(const Checkpoint *checkpoint);

/* Sets, in an object of config.json's keys, the special token ids that the tokenizer overrides. */
Status carried_token_ids(const Carried *carried, json_t *config);
