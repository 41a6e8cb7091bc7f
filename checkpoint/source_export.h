/* A source as a Hugging Face model, or its adapter as PEFT's. */
#pragma once

#include "checkpoint/hf/export.h"
#include "checkpoint/source.h"

/* Opens the weights, and exports them with the source's tokenizer. */
Status source_export(ModelSource *source, const ExportRequest *request);

/* Refuses a target that would replace anything that the source is read from. */
Status source_spare(const ModelSource *source, const char *target);
