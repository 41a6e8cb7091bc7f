/* Reading a source's weights. */
#pragma once

#include "checkpoint/sharded/saved_carried.h"
#include "checkpoint/source.h"

/* Checks that all the weights are there, and readies the readers' threads. Under a checkpoint that
 * names its base, that must be the same model. The checkpoint that a source follows is its run's to
 * index. */
Status source_open_weights(ModelSource *source, Readers readers);
/* The same without the base, for the tensors in STORAGE_OWN of a source with an adapter. */
Status source_open_own_weights(ModelSource *source, int threads);

/* A StateSource on a ModelSource. Only a checkpoint that it follows gives more than MASTER_SLOT,
 * or its masters as they are: any other's come as whole_model_read() has them. */
Status source_read(void *context, int thread, int index, const char *slot, const Region *region,
                   float *values);

/* Of weights that are open: the tensors that came with them and are only carried. If a checkpoint
 * holds those they are `saved`'s, which the caller closes even if this fails. */
Status source_carried(ModelSource *source, SavedCarried *saved, const Carried **carried);

/* Of weights that are open: makes the record of the base, if there is none yet. */
Status source_record_base(ModelSource *source, Readers readers);
/* Whether the model has only some of its base's layers. */
bool source_cuts_base(const ModelSource *source);
/* Adds to a checkpoint's manifest what it needs beyond the config.json. */
void source_describe(const ModelSource *source, bool names_base, json_t *description);

/* From a few values of each tensor, so it is quick at any size and does not depend on the path or
 * on how they are cut into files. 0 for fresh weights. With an adapter it is the adapter's. */
Status source_fingerprint(ModelSource *source, uint64_t *fingerprint);
