/* A model as a Hugging Face folder or an archive of one, streamed a chunk at a time on the calling
 * thread: config.json, the tokenizer's files, and safetensors with an index if there are several.
 */
#pragma once

#include "checkpoint/source.h"

typedef struct {
    const char *target;
    DType dtype;
    int64_t max_file_bytes; /* of the tensors in one file; a larger tensor has a file to itself */
    /* Asked between chunks, if it is not NULL. True makes the export fail and leave nothing. */
    bool (*cancelled)(const void *context);
    const void *context;
} ExportRequest;

/* Opens the source's weights. The target changes only once the whole export is on the disk. */
Status export_model(ModelSource *source, const ExportRequest *request);

/* Refuses a target that exists and holds anything but an earlier export. */
Status export_check_target(const char *target);

/* What an export allocates, beyond one thread's reading of a checkpoint. */
int64_t export_bytes(void);
