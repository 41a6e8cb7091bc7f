/* A PEFT folder with a LoRA adapter, over a base model. */
#pragma once

#include "checkpoint/hf/import.h"

/* It holds pointers into itself, so it stays where it was opened. */
typedef struct {
    Path folder;
    /* The base model as the adapter leaves it, which may be larger, or no longer tied. The folder
     * has the tensors that are in STORAGE_OWN. */
    ModelConfig config;
    TensorTable table;
    TensorTable in_file; /* the same tensors, in the file's shapes */
    Import import;
} PeftAdapter;

/* Whether it has an adapter and no model of its own. */
bool peft_is_folder(const char *folder);
/* The path or hub name that it gives for its base model. */
Status peft_base_name(const char *folder, Path *name);

/* Close it even if this fails. */
Status peft_open(const char *folder, const ModelConfig *base, PeftAdapter *adapter);
void peft_close(PeftAdapter *adapter);

/* As import_read(), for a tensor of `table`. */
Status peft_read(const PeftAdapter *adapter, int index, const Region *region, float *values);
