/* Evaluation during a run: its sets, when they are due, and what follows from the first set's
 * score. */
#pragma once

#include "engine/run/progress.h"
#include "engine/train/scoring.h"

enum { MAX_EVALUATION_SETS = 64, EVALUATION_KEY_BYTES = 64 };

typedef struct {
    char key[EVALUATION_KEY_BYTES];
    Part part;
    const char *path; /* as it was given; NULL for a part of --data */
    Inputs inputs;
} EvaluationSet;

typedef struct {
    EvaluationSet *sets; /* the validation sets, then any test set */
    int count;
    /* Of the last evaluation. A first set that has a name is there twice: as "eval" too. */
    Score scores[MAX_EVALUATION_SETS + 3];
    int score_count;
} Evaluator;

/* Resolves a name as --data takes it into the path of its tokens. */
typedef Status (*DataLocator)(void *context, const char *name, Reading reading, Names *paths);

/* Refuses flags that need a set which is not given, and sets of one name. */
Status evaluator_check(const Options *options);
/* `training` has --data's paths, which are read with `reading`. Close the evaluator even if this
 * fails. */
Status evaluator_open(Evaluator *evaluator, const Options *options, const Names *training,
                      int64_t vocabulary, Reading reading, DataLocator locate, void *context);
/* Makes the rows for the options' --seq-len. */
Status evaluator_cut(Evaluator *evaluator, const Options *options);
/* Forgets a `record` of other samples than the first set now has. */
void evaluator_match_record(const Evaluator *evaluator, const Options *options,
                            ScoreRecord *record);
/* Says which files and examples the sets leave out. */
void evaluator_log(const Evaluator *evaluator);
void evaluator_close(Evaluator *evaluator);

bool evaluator_masks_documents(const Evaluator *evaluator);
bool evaluator_is_due(const Evaluator *evaluator, const Options *options, int64_t step);
/* Scores the validation sets, and the test set if the run ends here, and updates `record`. A signal
 * leaves out the sets that were not finished. */
Status evaluator_run(Evaluator *evaluator, Trainer *trainer, Control *control, int64_t step,
                     ScoreRecord *record);

/* "--target-loss" or "--target-accuracy" if the evaluation of `step` met it; otherwise NULL. */
const char *target_reached(const Options *options, const ScoreRecord *record, int64_t step);
