/* A source as a Hugging Face model, or its adapter as PEFT's. */
#pragma once

#include "checkpoint/hf/export.h"
#include "checkpoint/source.h"

/* Opens the weights, and exports them with the source's tokenizer. */
Status source_export(ModelSource *source, const ExportRequest *request);

/* How the weights of its export are compressed. Zeroed where they are not, as after an adapter has
 * been merged into them. */
SavedCompression source_compressed_weights(const ModelSource *source);
/* Whether it is a checkpoint of a run that compresses only from a later step. */
bool source_awaits_compression(const ModelSource *source);

/* Refuses a target that would replace anything that the source is read from. */
Status source_spare(const ModelSource *source, const char *target);
