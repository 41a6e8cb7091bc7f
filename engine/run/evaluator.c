#include "engine/run/evaluator.h"

#include <math.h>

#include "base/random.h"

enum { USUAL_EVALUATIONS = 10, MAX_USUAL_PERIOD = 1000 };

int64_t evaluation_samples(const EvaluationSet *set, const EvaluationSettings *settings) {
    int64_t rows = blend_rows(&set->blend);
    return settings->samples == AUTO || set->part == PART_TEST ? rows
                                                               : min64(rows, settings->samples);
}

void evaluation_match_record(const EvaluationSettings *settings, const EvaluationSets *sets,
                             ScoreRecord *record) {
    if (sets->count == 0)
        return;
    const EvaluationSet *first = sets->items;
    uint64_t fingerprint = random_bits(random_bits(blend_fingerprint(&first->blend),
                                                   (uint64_t)evaluation_samples(first, settings)),
                                       (uint64_t)first->blend.rows->settings.seq_len);
    Path compression = compression_text(&settings->compression);
    for (const char *at = compression.text; *at; at++)
        fingerprint = random_bits(fingerprint, (unsigned char)*at);
    if (record->fingerprint != fingerprint)
        *record = (ScoreRecord){.fingerprint = fingerprint};
}

bool evaluator_is_due(const Evaluator *evaluator, int64_t step) {
    const EvaluationSettings *settings = evaluator->settings;
    int64_t period =
        settings->every != AUTO
            ? settings->every
            : min64(MAX_USUAL_PERIOD, divide_up(settings->last_step, USUAL_EVALUATIONS));
    if (evaluator->sets->count == 0)
        return false;
    if (step == 0)
        return evaluation_sets_have_validation(evaluator->sets);
    return step == settings->last_step ||
           (evaluation_sets_have_validation(evaluator->sets) && period > 0 && step % period == 0);
}

static void note_first(const EvaluationSettings *settings, const Score *score, int64_t step,
                       ScoreRecord *record) {
    if (!isfinite(score->loss))
        return;
    if (step == 0) {
        record->has_initial = true;
        record->initial_loss = score->loss;
        return;
    }
    if (step < settings->first_compressed)
        return;
    record->step = step;
    record->loss = score->loss;
    record->accuracy = score->accuracy;
    if (record->best_step == 0 || score->loss < record->best_loss) {
        record->best_step = step;
        record->best_loss = score->loss;
    }
}

Status evaluator_run(Evaluator *evaluator, Trainer *trainer, Control *control, int64_t step,
                     ScoreRecord *record, bool *abandoned) {
    const EvaluationSettings *settings = evaluator->settings;
    const ScoreRecord before = *record;
    *abandoned = false;
    EvaluationSet *sets = evaluator->sets->items;
    evaluator->score_count = 0;
    for (EvaluationSet *set = sets; set < sets + evaluator->sets->count; set++) {
        if (set->part == PART_TEST && step < settings->last_step &&
            !target_reached(settings, record, step))
            break;
        Score score = {.key = set->key};
        TRY(scoring_run(trainer, &set->blend, evaluation_samples(set, settings), control, step,
                        &score, abandoned));
        if (*abandoned) {
            *record = before;
            evaluator->score_count = 0;
            break;
        }
        bool is_first = set == sets && set->part == PART_VALIDATION;
        if (is_first)
            note_first(settings, &score, step, record);
        if (is_first && strcmp(set->key, "eval") != 0) {
            evaluator->scores[evaluator->score_count] = score;
            evaluator->scores[evaluator->score_count++].key = "eval";
        }
        evaluator->scores[evaluator->score_count++] = score;
    }
    return OK;
}

const char *target_reached(const EvaluationSettings *settings, const ScoreRecord *record,
                           int64_t step) {
    if (record->step != step || step == 0)
        return NULL;
    if (settings->target_loss != AUTO && record->loss <= settings->target_loss)
        return "--target-loss";
    return settings->target_accuracy != AUTO && record->accuracy >= settings->target_accuracy
               ? "--target-accuracy"
               : NULL;
}
