/* Data for a command that has no folder of its own. A corpus is prepared into a temporary one,
 * which goes when the command ends, however it ends. */
#pragma once

#include <sys/types.h>

#include "data/formats/dataset.h"
#include "engine/run/data/inputs.h"

/* Zeroed, it is closed. */
typedef struct {
    Names paths; /* of tokens, one for each name */
    Path folder;
    pid_t cleaner; /* a process that removes the folder once `lifeline` is closed; or 0 */
    int lifeline;
    Failure idle_flag; /* it waits, since a file that cannot be read is the better explanation */
} ScratchData;

typedef struct {
    const PreparingSettings *preparing;
    TokenHints hints;
    Reading reading;
    Control *control;         /* NULL outside a job; otherwise every rank calls */
    const ModelSource *model; /* gives the tokenizer, and a run its date; or NULL */
} ScratchRequest;

/* Close the data even if this fails. */
Status scratch_data_open(const ScratchRequest *request, const Names *names, ScratchData *data);
void scratch_data_close(ScratchData *data);

/* Once a data set has been opened from each path: gives them the names that the user knows, and
 * refuses a flag that has had no effect. */
Status scratch_data_finish(const ScratchData *data, const Names *names, Dataset *datasets);
/* For a command that reads no corpus: refuses the flags that only a corpus has a use for. */
Status scratch_data_refuse_flags(const PreparingSettings *preparing);
