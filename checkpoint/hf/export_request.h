/* What is to be exported, and where to. */
#pragma once

#include "checkpoint/sharded/saved_tokenizer.h"

/* Its values are asked for on one thread, in MASTER_SLOT. */
typedef struct {
    const char *name; /* for the log */
    const char *base; /* of an adapter: its base model's path or hub name, or NULL */
    const ModelConfig *config;
    const TensorTable *table;
    const SavedTokenizer *tokenizer;
    StateSource read;
    void *context;
} ExportedModel;

typedef enum { EXPORT_MODEL, EXPORT_ADAPTER } ExportFormat;

typedef struct {
    const char *target;
    ExportFormat format;
    DType dtype;
    int64_t max_file_bytes; /* of the tensors in one file; a larger tensor has a file to itself */
    /* Asked between chunks, if it is not NULL. True makes the export fail and leave nothing. */
    bool (*cancelled)(const void *context);
    const void *context;
} ExportRequest;
