/* Evaluation during a run: when it is due, and what follows from the first set's score. */
#pragma once

#include "engine/run/data/evaluation_sets.h"
#include "engine/run/resume/progress.h"
#include "engine/train/scoring.h"

typedef struct {
    int64_t last_step; /* the run's */
    int64_t every;     /* steps; 0 for only at the start and the end, or AUTO */
    int64_t samples;   /* from the start of each validation set; AUTO for all */
    bool keep_best;
    double target_loss, target_accuracy; /* AUTO for none */
    /* Only scores of the model as it is to be count as the best, or reach a target. */
    Compression compression;
    int64_t first_compressed; /* step */
} EvaluationSettings;

typedef struct {
    const EvaluationSettings *settings;
    EvaluationSets *sets;
    /* Of the last evaluation. A first set that has a name is there twice: as "eval" too. */
    Score scores[2 * MAX_EVALUATION_SETS + 3];
    int score_count;
} Evaluator;

/* How many of the set's samples an evaluation takes. */
int64_t evaluation_samples(const EvaluationSet *set, const EvaluationSettings *settings);

/* Forgets a `record` of other samples than the first set now has, or of another compression. */
void evaluation_match_record(const EvaluationSettings *settings, const EvaluationSets *sets,
                             ScoreRecord *record);

/* After `step`. Step 0 stands for the weights that the run begins with. */
bool evaluator_is_due(const Evaluator *evaluator, int64_t step);
/* Scores the validation sets, and the test sets if the run ends here, and updates `record`. If a
 * signal has it `abandoned`, there are no scores and the record is as it was. */
Status evaluator_run(Evaluator *evaluator, Trainer *trainer, Control *control, int64_t step,
                     ScoreRecord *record, bool *abandoned);

/* "--target-loss" or "--target-accuracy" if the evaluation of `step` met it; otherwise NULL. */
const char *target_reached(const EvaluationSettings *settings, const ScoreRecord *record,
                           int64_t step);
