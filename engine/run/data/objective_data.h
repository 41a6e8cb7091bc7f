/* Which objective a model and its data call for, and the data as that objective reads it. */
#pragma once

#include "checkpoint/source.h"
#include "data/sampling/blend.h"
#include "engine/run/data/preparing.h"
#include "engine/train/objectives/kinds.h"

typedef struct {
    int64_t objective; /* an ObjectiveKind, or AUTO */
    double mask_rate;  /* or AUTO */
} ObjectiveDataSettings;

typedef struct {
    const ObjectiveDataSettings *settings;
    const PreparingSettings *preparing;
    const ModelSource *model;
    int64_t vocabulary;
    Reading reading;
    /* An ObjectiveKind; or AUTO, and then the first source that is opened decides it. */
    int64_t kind;
    double earlier_mask_rate; /* a resumed run's, which stands for AUTO; or 0 */
    bool draws_masks;         /* of any source that has been opened */
} ObjectiveData;

/* What the flag or else the model decides, which is AUTO where that is left to the data. It refuses
 * an objective that the model cannot be trained on. */
Status objective_for_model(int64_t given, const ModelConfig *model, int64_t *kind);

/* For a plan, which reads no data: whether `name` begins with pairs of preferences. It gives false
 * for whatever is not there to be looked at, and leaves pipes and buckets alone. */
bool objective_data_has_pairs(const char *name, const PreparingSettings *preparing,
                              TokenHints hints);

/* As blend_open(), with a source of examples for each path where the objective takes examples. */
Status objective_data_open(ObjectiveData *data, const BlendSettings *settings, const Names *paths,
                           Blend *blend);
