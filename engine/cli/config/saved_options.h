/* The settings that shape a run's result: which a resumed run inherits, and which may differ. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/run/start.h"

/* What is left to `auto` stays as the run has it, whatever this version would choose. */
Status saved_options_inherit(const Resume *resume, Options *options);
/* For scoring pairs as the checkpoint's run did. It need not be open. */
Status saved_options_inherit_preferences(const Checkpoint *checkpoint, Options *options);

/* How resolved options, the model and the data differ from the checkpoint's. */
typedef struct {
    Path applied, refused; /* in words: with leave, and without */
    bool lengthens;        /* the run takes more steps */
    bool reshapes;         /* anything else differs */
} Changes;

Changes saved_options_compare(const Start *start, const Progress *progress, const Options *options);
/* The names of the settings that shape the result, could be left to `auto`, and were not. */
json_t *saved_options_given(const Options *given);
