#include "engine/run/evaluator.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"

/* A set of its own is whole, and a part of several sources takes each by its size. */
static Options options_for(const EvaluationSet *set, const Options *options) {
    Options own = *options;
    own.data_weights = NULL;
    own.split = set->path ? NULL : options->split;
    return own;
}

/* Among several, a set without a name takes its file's. */
static EvaluationSet name_set(const char *text, bool alone) {
    EvaluationSet set = {.part = PART_VALIDATION, .path = option_named_path(text)};
    bool named = set.path != text;
    Path name = named ? path_format("%.*s", (int)(set.path - 1 - text), text) : path_name(text);
    name.text[strcspn(name.text, ".")] = '\0';
    for (char *at = name.text; *at; at++)
        *at = strchr(SET_NAME_LETTERS, *at) ? *at : '_';
    snprintf(set.key, sizeof set.key, named || !alone ? "eval_%.50s" : "eval", name.text);
    return set;
}

/* Leaves their inputs closed. */
static void list_sets(Evaluator *evaluator, const Options *options) {
    const Names *given = &options->eval_data;
    bool splits = inputs_has_part(options, PART_VALIDATION);
    if (splits)
        APPEND(evaluator->sets, evaluator->count) =
            (EvaluationSet){"eval", .part = PART_VALIDATION};
    for (int i = 0; i < given->count; i++)
        APPEND(evaluator->sets, evaluator->count) =
            name_set(given->items[i], given->count == 1 && !splits);
    if (options->test_data || inputs_has_part(options, PART_TEST))
        APPEND(evaluator->sets, evaluator->count) =
            (EvaluationSet){"test", PART_TEST, .path = options->test_data};
}

static Status check_sets(const Evaluator *evaluator, const Options *options) {
    for (int i = 0; i < evaluator->count; i++)
        for (int j = 0; j < i; j++)
            if (strcmp(evaluator->sets[i].key, evaluator->sets[j].key) == 0)
                return fail(ERROR_INPUT,
                            "two evaluation sets would both report %s_loss; name them, as in "
                            "--eval-data NAME=PATH",
                            evaluator->sets[i].key);
    bool validates = evaluator->count > 0 && evaluator->sets[0].part == PART_VALIDATION;
    const char *needing = options->keep_best                 ? "keep-best"
                          : options->target_loss != AUTO     ? "target-loss"
                          : options->target_accuracy != AUTO ? "target-accuracy"
                          : options->eval_every > 0          ? "eval-every"
                                                             : NULL;
    if (needing && !validates)
        return fail(ERROR_INPUT, "--%s needs data to evaluate; give --eval-data or --split",
                    needing);
    if (options->keep_best && options->save_mode == SAVE_OFF)
        return fail(ERROR_INPUT, "--keep-best needs checkpoints, and --save-mode is off");
    return OK;
}

Status evaluator_check(const Options *options) {
    if (options->eval_data.count > MAX_EVALUATION_SETS)
        return fail(ERROR_INPUT, "--eval-data is given over %d times", MAX_EVALUATION_SETS);
    Evaluator evaluator = {0};
    list_sets(&evaluator, options);
    Status status = check_sets(&evaluator, options);
    evaluator_close(&evaluator);
    return status;
}

Status evaluator_open(Evaluator *evaluator, const Options *options, const Names *training,
                      int64_t vocabulary, Reading reading, DataLocator locate, void *context) {
    Status status = OK;
    list_sets(evaluator, options);
    for (int i = 0; i < evaluator->count && status == OK; i++) {
        EvaluationSet *set = &evaluator->sets[i];
        Options own = options_for(set, options);
        Reading held_out = {set->part == PART_TEST ? SPLIT_TEST : SPLIT_VALIDATION,
                            .legacy = reading.legacy};
        Names paths = {0};
        if (set->path)
            status = locate(context, set->path, held_out, &paths);
        if (status == OK)
            status = inputs_open(&own, set->path ? &paths : training, vocabulary,
                                 set->path ? held_out : reading, &set->inputs);
        names_free(&paths);
    }
    return status;
}

static int64_t samples_of(const EvaluationSet *set, const Options *options) {
    int64_t rows = inputs_rows(&set->inputs);
    return options->eval_batches == AUTO || set->part == PART_TEST
               ? rows
               : min64(rows, options->eval_batches * options->global_batch);
}

Status evaluator_cut(Evaluator *evaluator, const Options *options) {
    for (EvaluationSet *set = evaluator->sets; set < evaluator->sets + evaluator->count; set++) {
        Options own = options_for(set, options);
        TRY(error_context(inputs_cut(&set->inputs, &own, set->path ? PART_TRAIN : set->part),
                          "the %s set", option_choice("part", set->part).text));
    }
    return OK;
}

void evaluator_log(const Evaluator *evaluator) {
    for (EvaluationSet *set = evaluator->sets; set < evaluator->sets + evaluator->count; set++) {
        for (int i = 0; i < set->inputs.count; i++) {
            if (set->path)
                inputs_log_files(&set->inputs.datasets[i], set->key);
            inputs_log_cuts(&set->inputs.rows[i], set->key);
        }
    }
}

void evaluator_match_record(const Evaluator *evaluator, const Options *options,
                            ScoreRecord *record) {
    if (evaluator->count == 0)
        return;
    const EvaluationSet *first = evaluator->sets;
    uint64_t fingerprint = random_bits(
        random_bits(inputs_fingerprint(&first->inputs), (uint64_t)samples_of(first, options)),
        (uint64_t)options->seq_len);
    if (record->fingerprint != fingerprint)
        *record = (ScoreRecord){.fingerprint = fingerprint};
}

void evaluator_close(Evaluator *evaluator) {
    for (int i = 0; i < evaluator->count; i++)
        inputs_close(&evaluator->sets[i].inputs);
    free(evaluator->sets);
    *evaluator = (Evaluator){0};
}

bool evaluator_masks_documents(const Evaluator *evaluator) {
    bool any = false;
    for (int i = 0; i < evaluator->count; i++)
        any |= evaluator->sets[i].inputs.document_mask;
    return any;
}

bool evaluator_is_due(const Evaluator *evaluator, const Options *options, int64_t step) {
    enum { USUAL_EVALUATIONS = 10, MAX_USUAL_PERIOD = 1000 };
    int64_t period = options->eval_every != AUTO
                         ? options->eval_every
                         : min64(MAX_USUAL_PERIOD, divide_up(options->steps, USUAL_EVALUATIONS));
    if (evaluator->count == 0)
        return false;
    return step == options->steps ||
           (evaluator->sets[0].part == PART_VALIDATION && period > 0 && step % period == 0);
}

static void note_first(const Score *score, int64_t step, ScoreRecord *record) {
    if (!isfinite(score->loss))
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
                     ScoreRecord *record) {
    const Options *options = trainer->options;
    evaluator->score_count = 0;
    for (EvaluationSet *set = evaluator->sets; set < evaluator->sets + evaluator->count; set++) {
        if (set->part == PART_TEST && step < options->steps &&
            !target_reached(options, record, step))
            break;
        Score score = {.key = set->key};
        bool abandoned = false;
        TRY(scoring_run(trainer, &set->inputs, samples_of(set, options), control, step, &score,
                        &abandoned));
        if (abandoned) {
            log_warning("a signal came while step %lld was evaluated, so it has no %s_loss; "
                        "'tessera eval' can score its checkpoint",
                        (long long)step, set->key);
            break;
        }
        bool is_first = set == evaluator->sets && set->part == PART_VALIDATION;
        if (is_first)
            note_first(&score, step, record);
        if (is_first && strcmp(set->key, "eval") != 0)
            evaluator->scores[evaluator->score_count++] =
                (Score){"eval", score.loss, score.accuracy, score.tokens};
        evaluator->scores[evaluator->score_count++] = score;
    }
    return OK;
}

const char *target_reached(const Options *options, const ScoreRecord *record, int64_t step) {
    if (record->step != step || step == 0)
        return NULL;
    if (options->target_loss != AUTO && record->loss <= options->target_loss)
        return "--target-loss";
    return options->target_accuracy != AUTO && record->accuracy >= options->target_accuracy
               ? "--target-accuracy"
               : NULL;
}
