/* A source as a Hugging Face model, or its adapter as PEFT's. */
#pragma once

#include "checkpoint/hf/export.h"
#include "checkpoint/source.h"

/* Opens the weights, and exports them with the source's tokenizer. */
Status source_export(ModelSource *source, const ExportRequest *request);

/* Refuses a target that would replace the base model, for a source that will go on needing it. */
Status source_spare_base(const ModelSource *source, const char *target);
/* Refuses one for a merged model that would replace the PEFT folder that it is made from. */
Status source_spare_adapter(const ModelSource *source, const char *target);
