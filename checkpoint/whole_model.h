/* A model that has all of its tensors in one place: a preset or a config.json, which give fresh
 * weights, a Hugging Face folder, or a checkpoint. source.h puts an adapter or new tokens over it.
 */
#pragma once

#include "checkpoint/hf/import.h"
#include "checkpoint/sharded/reader.h"

typedef enum { SOURCE_FRESH, SOURCE_HUGGING_FACE, SOURCE_CHECKPOINT } SourceKind;

/* It holds pointers into itself, so it stays where it was opened. */
typedef struct {
    SourceKind kind;
    Path where;
    char hub_name[256]; /* empty unless it was found by one */
    ModelConfig config;
    json_t *file_config; /* its config.json, before any changes; NULL if it has none */
    TensorTable table;   /* in STORAGE_BASE or, where the files have it so, STORAGE_NF4 */
    uint64_t seed;       /* of fresh weights */
    Import import;
    Checkpoint checkpoint; /* which may prove not to be whole: see checkpoint_is_partial() */
} WholeModel;

/* The path that a name stands for: its own, or that of a model in the Hugging Face cache. */
Status whole_model_locate(const char *name, Path *where);

/* Reads the configuration alone, with the `changes` of --model-set, which may be NULL. A run stands
 * for its newest checkpoint. Close it even if either of these fails. */
Status whole_model_open(const char *name, const Names *changes, WholeModel *model);
/* The folder's weights under a configuration that is known. With no folder they are fresh. */
Status whole_model_open_as(const char *folder, const json_t *config, WholeModel *model);

/* Checks that all the weights are there, and readies `threads` to read them. */
Status whole_model_open_weights(WholeModel *model, int threads);
/* The names of the tensors that its open files lack, and that so start fresh; empty for none. */
Path whole_model_lacking(const WholeModel *model);
/* Of an encoder whose weights are open: says which heads start fresh, and which are only carried.
 */
void whole_model_log_heads(const WholeModel *model);
/* A checkpoint's weights come as its forward pass used them, so of any compression `config` has
 * only the activations'. */
Status whole_model_read(WholeModel *model, int thread, int tensor, const Region *region,
                        float *values);
/* Lets the files go, and keeps the configuration and the table. */
void whole_model_close_weights(WholeModel *model);
void whole_model_close(WholeModel *model);

/* Opens a checkpoint, or a run's newest. Close it even if this fails. */
Status checkpoint_open_newest(const char *folder, Checkpoint *checkpoint);
/* A checkpoint's configuration with the changes of --model-set, which may not change its shape. */
Status checkpoint_config_with_changes(const Checkpoint *checkpoint, const Names *changes,
                                      ModelConfig *config);
