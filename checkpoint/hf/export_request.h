/* What is to be exported, and where to. */
#pragma once

#include "checkpoint/safetensors/carried.h"
#include "checkpoint/sharded/saved_tokenizer.h"

/* Gives some whole rows of a tensor, in room for [rows, columns]. */
typedef Status (*RowSource)(void *context, int tensor, int64_t row, int64_t rows, float *values);

/* A model's compressible tensors as integers. */
typedef struct {
    PackedScheme scheme;
    RowSource read_codes, read_scales; /* [rows, columns] and [rows, groups] */
    void *context;
} PackedWeights;

/* Its values are asked for on one thread, in MASTER_SLOT. */
typedef struct {
    const char *name; /* for the log */
    const char *base; /* of an adapter: its base model's path or hub name, or NULL */
    const ModelConfig *config;
    const TensorTable *table;
    const SavedTokenizer *tokenizer;
    const Carried *carried; /* NULL for an adapter */
    StateSource read;
    void *context;
    uint64_t line; /* the same for the steps of one line of training; 0 for no checkpoint */
    int64_t step;
    const PackedWeights *packed; /* NULL unless they are written so */
} ExportedModel;

/* What a run knows of its target. */
typedef struct {
    const char *checkpoints; /* its folder of them, which the export is stamped with */
    /* What it may have put there, oldest first: objects with a "step" and an inventory, "files". */
    const json_t *made;
    bool supersedes; /* those of no later step may be deleted */
    /* Given the new inventory, before the target changes. */
    Status (*announce)(void *context, json_t *files);
    void *context;
    const char *like; /* an export whose permissions a new target is to have; or NULL */
} ExportClaim;

typedef enum { EXPORT_MODEL, EXPORT_ADAPTER, EXPORT_PACKED } ExportFormat;

typedef struct {
    const char *target;
    ExportFormat format;
    DType dtype;
    int64_t max_file_bytes; /* of the tensors in one file; a larger tensor has a file to itself */
    /* Asked between chunks, if it is not NULL. True makes the export fail and leave nothing. */
    bool (*cancelled)(const void *context);
    const void *context;
    const ExportClaim *claim; /* NULL outside a run */
} ExportRequest;
