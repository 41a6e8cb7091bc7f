/* From the names of data to paths of tokens. A corpus is first prepared into a folder that is named
 * for all that decides its tokens, unless that folder is there. */
#pragma once

#include "checkpoint/source.h"
#include "data/formats/token_file.h"
#include "engine/run/data/preparing.h"
#include "engine/run/data/reading_record.h"
#include "shard/cluster/control.h"

/* Whom the data is for. */
typedef struct {
    Control *control;          /* NULL outside a job */
    const ModelSource *model;  /* NULL for none */
    const Checkpoint *resumed; /* NULL for a fresh start */
    bool legacy;               /* as a Reading's */
    ReadingRecord record;
    double mask_rate;     /* as an ObjectiveData's earlier one */
    bool trains;          /* so --add-token must name tokens that are new */
    bool every_rank;      /* the ranks share no folder; otherwise rank 0 prepares for all */
    bool may_be_unshared; /* so a host that does not see what rank 0 has prepared makes its own */
    const char *folder;
    Status (*claim_folder)(void *context); /* called before anything is written there; or NULL */
    void *context;
} DataOwner;

/* Set the first part, and zero the rest. */
typedef struct {
    const PreparingSettings *settings;
    const Names *deciding; /* names and values, in turn, of the settings that decide tokens */
    const DataOwner *owner;
    TokenHints hints;
    bool several; /* more than one name will be located */

    ChatDate date; /* that the first template to take one was given */
    uint64_t effects;
} Inputs;

/* Whether a name is of text that must be prepared for the model, which may be NULL. */
bool inputs_is_corpus(const char *name, TokenHints hints, const ModelSource *model);
/* Adds the path of the tokens that a name stands for. Every rank calls it. */
Status inputs_locate(Inputs *inputs, const char *name, Reading reading, Names *paths);
/* After the last: refuses a flag that has had no effect on any, and gives what the run must keep.
 */
Status inputs_finish(const Inputs *inputs, ReadingRecord *record);
