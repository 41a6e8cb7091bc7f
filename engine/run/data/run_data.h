/* A run's data. Text is first prepared into the run's folder by rank 0, while the others wait. */
#pragma once

#include "engine/run/data/evaluation_sets.h"
#include "engine/run/data/inputs.h"
#include "engine/run/data/objective_data.h"
#include "engine/run/data/run_vocabulary.h"

typedef struct {
    Names paths;
    BlendSettings blend;
    ObjectiveDataSettings objective;
    EvaluationPaths evaluation;
    PreparingSettings preparing;
    Names deciding; /* as in Inputs */
} DataSettings;

typedef struct {
    ObjectiveKind objective;
    Blend training;
    EvaluationSets evaluation;
    ReadingRecord record;
    RunVocabulary vocabulary; /* the model must be given its rows before it meets the data */
} RunData;

/* Close the data even if this fails. */
Status run_data_open(const DataSettings *settings, const DataOwner *owner, RunData *data);
/* Makes the rows of all of it, or makes them again. */
Status run_data_cut(RunData *data, RowShape shape);
void run_data_close(RunData *data);
