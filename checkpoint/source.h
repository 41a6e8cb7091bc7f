/* Whatever a user names as a model: a preset or a config.json, which give fresh weights, or a
 * Hugging Face folder or hub name, a run or a checkpoint, which give their own. */
#pragma once

#include "checkpoint/hf/export.h"
#include "checkpoint/hf/import.h"
#include "checkpoint/sharded/reader.h"

typedef enum { SOURCE_FRESH, SOURCE_HUGGING_FACE, SOURCE_CHECKPOINT } SourceKind;

typedef struct {
    SourceKind kind;
    Path where;
    char hub_name[256]; /* empty unless it was found by one */
    ModelConfig config;
    json_t *file_config; /* its config.json, before any changes; NULL if it has none */
    TensorTable table;
    uint64_t seed; /* of fresh weights */
    Import import;
    Checkpoint checkpoint;
} ModelSource;

/* Whether the name is a preset, a path or a model in the Hugging Face cache. */
bool source_exists(const char *name);
/* Reads the configuration alone, with the `changes` of --model-set, which may be NULL. A run stands
 * for its newest checkpoint. Close it even if this fails. */
Status source_open(const char *name, const Names *changes, ModelSource *source);
/* Whether it is a checkpoint of a run whose steps have all been skipped. */
bool source_is_untrained(const ModelSource *source);
/* Checks that all the weights are there, and readies `threads` to read them. */
Status source_open_weights(ModelSource *source, int threads);
/* Of weights that are open, from a few values of each tensor, so it is quick at any size and does
 * not depend on the path or on how they are cut into files. 0 for fresh weights. */
Status source_fingerprint(ModelSource *source, uint64_t *fingerprint);
/* Lets the files go, and keeps the configuration and the table. */
void source_close_weights(ModelSource *source);
void source_close(ModelSource *source);

/* A StateSource on a ModelSource, for MASTER_SLOT. */
Status source_read(void *context, int thread, int tensor, const char *slot, const Region *region,
                   float *values);

/* The tokenizer that goes with the weights; fresh ones have none. Call it before
 * source_close_weights(), and free the result even if it fails. */
Status source_tokenizer(const ModelSource *source, SavedTokenizer *saved);
/* Opens the weights, and exports them with that tokenizer. */
Status source_export(ModelSource *source, const ExportRequest *request);
