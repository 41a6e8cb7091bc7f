/* A model's adapter as a PEFT folder, or an archive of one: adapter_model.safetensors,
 * adapter_config.json and the tokenizer's files. Whole tensors that the base model does not hold go
 * with it. */
#pragma once

#include "checkpoint/hf/export_request.h"

/* Whether the export reads a tensor that is in the base model. PEFT saves whole modules, so it does
 * where a module has only some tensors of its own. */
bool peft_export_needs_base(const TensorTable *table);

/* The model's `base` is what the folder is to name as its base model. */
Status peft_export(const ExportedModel *model, const ExportRequest *request);
