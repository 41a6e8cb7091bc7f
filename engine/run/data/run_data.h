/* A run's data. Text is first prepared into the run's folder by rank 0, while the others wait. */
#pragma once

#include "checkpoint/source.h"
#include "engine/run/data/evaluation_sets.h"
#include "engine/run/data/preparing.h"
#include "engine/run/data/run_vocabulary.h"
#include "shard/cluster/control.h"

typedef struct {
    Names paths;
    BlendSettings blend;
    EvaluationPaths evaluation;
    PreparingSettings preparing;
    Names deciding; /* names and values, in turn, of the settings that decide prepared tokens */
} DataSettings;

/* The run that the data is for. */
typedef struct {
    Control *control;
    const ModelSource *model;
    const Checkpoint *resumed; /* NULL for a fresh start */
    bool legacy;               /* as a Reading's */
    const char *folder;
    Status (*claim_folder)(void *context); /* called before anything is written there */
    void *context;
} DataOwner;

typedef struct {
    Blend training;
    EvaluationSets evaluation;
    RunVocabulary vocabulary; /* the model must be given its rows before it meets the data */
} RunData;

/* Close the data even if this fails. */
Status run_data_open(const DataSettings *settings, const DataOwner *owner, RunData *data);
/* Makes the rows of all of it, or makes them again. */
Status run_data_cut(RunData *data, RowShape shape);
void run_data_close(RunData *data);
