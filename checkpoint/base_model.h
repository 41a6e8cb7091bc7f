/* The base model, as a checkpoint that lacks its frozen tensors names it: by where it was, its
 * configuration, and a checksum of every value. So it may move, or be cut into other files. */
#pragma once

#include "checkpoint/whole_model.h"
#include "shard/cluster/control.h"

/* Who reads a model. With a `control`, all of its ranks call, and share the work. */
typedef struct {
    int threads;
    Control *control;
} Readers;

#define ONE_READER ((Readers){.threads = 1})

/* Of every value of the table's tensors, as `read` gives them. */
Status weights_checksum(const TensorTable *table, StateSource read, void *context, Readers readers,
                        uint64_t *checksum);

/* Of a model whose weights are open. It reads them all. The caller releases the record. */
Status base_model_record(WholeModel *model, Readers readers, json_t **record);

/* Opens the record's model with its weights, in `folder` or, if that is empty, where it was.
 * Refuses one that is gone or has other values. `owner` is the checkpoint, for messages. Close the
 * model even if this fails. */
Status base_model_open(const json_t *record, const char *folder, const char *owner, Readers readers,
                       WholeModel *model);

/* Its path, and its hub name if it has one or else its path. Both are NULL for fresh weights. */
const char *base_model_path(const json_t *record);
const char *base_model_name(const json_t *record);
/* Sets where it is. */
void base_model_place(json_t *record, const WholeModel *model);
