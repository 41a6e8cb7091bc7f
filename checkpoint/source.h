/* Whatever a user names as a model, as one table of tensors that can be read.
 *
 * At the bottom is a whole model. Over it may lie a PEFT adapter, or a checkpoint that holds only
 * what was trained. A run may leave layers out, and add a fresh adapter and rows for new tokens.
 * Each tensor is read from the topmost place that has it. */
#pragma once

#include "checkpoint/base_model.h"
#include "checkpoint/peft/peft_import.h"
#include "checkpoint/sharded/saved_tokenizer.h"
#include "models/config/kept_layers.h"

/* Where a tensor's values are read from. */
typedef struct {
    enum { PLACE_FRESH, PLACE_BASE, PLACE_PEFT, PLACE_CHECKPOINT } layer;
    int index;    /* in that one's table */
    int64_t rows; /* that it has there */
    float *mean;  /* of those, which any further rows begin as */
    /* Where only some layers are kept of a tensor that has rows, or columns, for each in turn: how
     * many a layer has. Otherwise 0. */
    int64_t layer_rows, layer_columns;
} TensorPlace;

/* It holds pointers into itself, so it stays where it was opened. */
typedef struct {
    SourceKind kind;
    Path where;
    ModelConfig config;
    json_t *file_config; /* its config.json, before any changes; NULL if it has none */
    TensorTable table;   /* with where a run would keep each tensor that it does not train */
    uint64_t seed;       /* of fresh weights */

    WholeModel base;     /* under a checkpoint, it is opened with the weights */
    KeptLayers kept;     /* of the base's */
    PeftAdapter peft;    /* its table is empty if there is none */
    Checkpoint partial;  /* it has no manifest if there is none */
    Checkpoint *resumed; /* a run's own, which then stands in for those two; or NULL */
    json_t *base_record; /* as base_model.h has it; NULL until the base is named by a checkpoint */
    Path base_folder;    /* where the user says that it now is; may be empty */
    TensorPlace *places; /* by tensor, while the weights are open */
} ModelSource;

/* Whether the name is a preset, a path or a model in the Hugging Face cache. */
bool source_exists(const char *name);
/* Reads the configuration alone, with the `changes` of --model-set, which may be NULL. A run stands
 * for its newest checkpoint. Close it even if this fails. */
Status source_open(const char *name, const Names *changes, ModelSource *source);
/* The same with an `adapter`, unless that is NULL: a PEFT folder, or a run or checkpoint of LoRA.
 */
Status source_open_adapted(const char *name, const char *adapter, const Names *changes,
                           ModelSource *source);
/* Lets the files go, and keeps the configuration, the table and the base's record. */
void source_close_weights(ModelSource *source);
void source_close(ModelSource *source);
/* For weights that are opened again. */
void source_forget_places(ModelSource *source);

/* The checkpoint that was named. It has no manifest if there is none. */
const Checkpoint *source_checkpoint(const ModelSource *source);
/* Whether it is a checkpoint of a run whose steps have all been skipped. */
bool source_is_untrained(const ModelSource *source);
static inline bool source_has_overlay(const ModelSource *source) {
    return source->partial.manifest || source->peft.table.count;
}
/* The folder of the whole model at the bottom, or NULL for fresh weights. */
const char *source_base_folder(const ModelSource *source);

/* Whether a checkpoint's model has the shape of this one, but for what new tokens or an adapter
 * have made of its vocabulary and its tying. */
bool source_fits_under(const ModelConfig *model, const ModelConfig *saved);

/* These three come before the weights are opened. The first takes a whole model. */
Status source_keep_layers(ModelSource *source, const KeptLayers *kept);
/* Takes the same model with more tokens or with an adapter. */
void source_extend(ModelSource *source, const ModelConfig *config);
/* Takes the adapter, the vocabulary and the tensors of a run's own checkpoint, which is of this
 * model, and outlives the reading. */
void source_follow(ModelSource *source, Checkpoint *resumed);

/* The tokenizer that goes with the weights; fresh ones have none. Call it before
 * source_close_weights(), and free the result even if it fails. */
Status source_tokenizer(const ModelSource *source, SavedTokenizer *saved);
