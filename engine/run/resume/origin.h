/* What --model names, and whether a run that is resumed began with it. */
#pragma once

#include "checkpoint/source.h"
#include "engine/run/resume/progress.h"
#include "engine/run/resume/resume.h"

typedef struct {
    const char *name;
    const char *adapter;   /* or NULL */
    Names changes;         /* to its config.json */
    const char *export_to; /* which the run may have written over it; or NULL */
    bool accept_changes;
} ModelRequest;

/* Opens the source, and refuses a model that a resumed run did not begin with. `origin` is then the
 * one for its checkpoints. Close the source even if this fails. */
Status origin_open_model(const ModelRequest *request, Resume *resume, Control *control,
                         ModelSource *source, ModelOrigin *origin);
/* Makes the source follow the checkpoint. Refuses one whose tensors do not fit, with the
 * differences. */
Status origin_follow(const char *name, Resume *resume, ModelSource *source);
Status origin_of(ModelSource *source, ModelOrigin *origin);
