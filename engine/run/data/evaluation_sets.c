#include "engine/run/data/evaluation_sets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "data/formats/listing.h"
#include "data/masked_lm/stored/example_files.h"
#include "data/selection/corpus_files.h"

#define SET_NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

const char *evaluation_set_path(const char *text) {
    size_t length = strspn(text, SET_NAME_LETTERS);
    return length > 0 && text[length] == '=' && !path_exists(text) ? text + length + 1 : text;
}

static const char *key_of(Part part) {
    return part == PART_TEST ? "test" : "eval";
}

/* Among several, a set without a name takes its file's. */
static EvaluationSet name_set(const char *text, Part part, bool alone) {
    EvaluationSet set = {.part = part, .path = evaluation_set_path(text)};
    bool named = set.path != text;
    Path name = named ? path_format("%.*s", (int)(set.path - 1 - text), text) : path_name(text);
    name.text[strcspn(name.text, ".")] = '\0';
    for (char *at = name.text; *at; at++)
        *at = strchr(SET_NAME_LETTERS, *at) ? *at : '_';
    snprintf(set.key, sizeof set.key, named || !alone ? "%s_%.50s" : "%s", key_of(part), name.text);
    return set;
}

/* A part of the training data comes first, and has no name. */
static Status add_sets(const Names *given, Part part, bool splits, EvaluationSets *sets) {
    if (given->count > MAX_EVALUATION_SETS)
        return fail(ERROR_INPUT, "--%s-data is given over %d times", key_of(part),
                    MAX_EVALUATION_SETS);
    if (splits) {
        EvaluationSet *set = &APPEND(sets->items, sets->count);
        *set = (EvaluationSet){.part = part};
        snprintf(set->key, sizeof set->key, "%s", key_of(part));
    }
    for (int i = 0; i < given->count; i++)
        APPEND(sets->items, sets->count) =
            name_set(given->items[i], part, given->count == 1 && !splits);
    return OK;
}

Status evaluation_sets_list(const EvaluationPaths *paths, const BlendSettings *training,
                            EvaluationSets *sets) {
    const Names *tests = &paths->test;
    bool replaces_part =
        tests->count == 1 && evaluation_set_path(tests->items[0]) == tests->items[0];
    *sets = (EvaluationSets){0};
    TRY(add_sets(&paths->validation, PART_VALIDATION, blend_has_part(training, PART_VALIDATION),
                 sets));
    TRY(add_sets(tests, PART_TEST, blend_has_part(training, PART_TEST) && !replaces_part, sets));
    for (int i = 0; i < sets->count; i++)
        for (int j = 0; j < i; j++)
            if (strcmp(sets->items[i].key, sets->items[j].key) == 0)
                return fail(ERROR_INPUT,
                            "two evaluation sets would both report %s_loss; name them, as in "
                            "--%s-data NAME=PATH",
                            sets->items[i].key, key_of(sets->items[i].part));
    return OK;
}

void evaluation_sets_close(EvaluationSets *sets) {
    for (int i = 0; i < sets->count; i++)
        blend_close(&sets->items[i].blend);
    free(sets->items);
    *sets = (EvaluationSets){0};
}

static void add_files(const char *name, TokenHints hints, Reading reading, Names *files) {
    Selection selection = {.reading = reading};
    const ExampleFormat *stored = example_files_format(name);
    if (stored)
        (void)example_files_list(name, stored, &selection);
    else if (listing_is_raw(name, hints))
        (void)corpus_files_list(&(Names){(char **)&name, 1}, NULL, &selection);
    else
        (void)listing_find(name, &selection);
    for (int i = 0; i < selection.files.count; i++)
        names_add(files, selection.files.items[i]);
    selection_free(&selection);
}

void evaluation_files(const EvaluationPaths *paths, TokenHints hints, bool legacy, Names *files) {
    for (int i = 0; i < paths->validation.count; i++)
        add_files(evaluation_set_path(paths->validation.items[i]), hints,
                  (Reading){SPLIT_VALIDATION, .legacy = legacy}, files);
    for (int i = 0; i < paths->test.count; i++)
        add_files(evaluation_set_path(paths->test.items[i]), hints,
                  (Reading){SPLIT_TEST, .legacy = legacy}, files);
}

Status evaluation_sets_cut(EvaluationSets *sets, RowShape shape) {
    for (EvaluationSet *set = sets->items; set < sets->items + sets->count; set++) {
        RowShape own = shape; /* a stream may be evaluated beside examples that are unpacked */
        own.unpacked &= blend_has_examples(&set->blend);
        TRY(error_context(blend_cut(&set->blend, own, set->path ? PART_TRAIN : set->part),
                          "the %s set", part_name(set->part)));
    }
    return OK;
}

bool evaluation_sets_have_validation(const EvaluationSets *sets) {
    return sets->count > 0 && sets->items[0].part == PART_VALIDATION;
}

bool evaluation_sets_mask_documents(const EvaluationSets *sets) {
    bool any = false;
    for (int i = 0; i < sets->count; i++)
        any |= sets->items[i].blend.document_mask;
    return any;
}

void evaluation_sets_log(const EvaluationSets *sets) {
    for (const EvaluationSet *set = sets->items; set < sets->items + sets->count; set++) {
        for (int i = 0; i < set->blend.count; i++) {
            if (set->path)
                blend_log_files(&set->blend.datasets[i], set->key);
            blend_log_cuts(&set->blend.rows[i], set->key);
        }
    }
}
