/* What --model names, and whether a run that is resumed began with it. */
#pragma once

#include "checkpoint/source.h"
#include "engine/run/resume/progress.h"
#include "engine/run/resume/resume.h"

typedef struct {
    const char *name;
    const char *adapter;     /* or NULL */
    Names changes;           /* to its config.json */
    const char *keep_layers; /* as kept_layers_parse() takes them; or NULL */
    const char *export_to;   /* which the run may have written over it; or NULL */
    bool accept_changes;
} ModelRequest;

/* Opens the request's model where `name` and `adapter` say that it is. With `resumed`, which may be
 * NULL, one that has no more layers than that is taken to have been cut already. Close it even if
 * this fails.
 */
Status model_request_open(const ModelRequest *request, const char *name, const char *adapter,
                          const Checkpoint *resumed, ModelSource *source);
/* Opens the source, and refuses a model that a resumed run did not begin with. `origin` is then the
 * one for its checkpoints. Close the source even if this fails. */
Status origin_open_model(const ModelRequest *request, Resume *resume, Control *control,
                         ModelSource *source, ModelOrigin *origin);
/* Makes the source follow the checkpoint. Refuses one whose tensors do not fit, with the
 * differences. */
Status origin_follow(const char *name, Resume *resume, ModelSource *source);
Status origin_of(ModelSource *source, ModelOrigin *origin);
