#include "data/selection/selection.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/memory.h"
#include "data/selection/hf_dataset.h"

#define ONLY(split) (1u << (split))
enum { TRAINABLE = ONLY(SPLIT_TRAIN) | ONLY(SPLIT_UNNAMED), SHOWN_NAMES = 8 };

static Status find_splits(const SplitFiles *files) {
    TRY(hf_dataset_splits(files));
    splits_by_entries(files);
    for (int i = 0; i < files->count;) {
        SplitFiles inner = split_entry(files, i);
        if (inner.paths[0][inner.start - 1] == '/')
            TRY(find_splits(&inner));
        i += inner.count;
    }
    return OK;
}

/* The splits to read, of those that are `present`. Both are sets of bits. */
static unsigned choose_splits(DataSplit wanted, unsigned present) {
    unsigned held_out = ONLY(SPLIT_VALIDATION) | ONLY(SPLIT_TEST);
    /* Beside unnamed files and no training split, all of an evaluation's folder is meant. */
    bool divided = present & ONLY(SPLIT_TRAIN) || !(present & ONLY(SPLIT_UNNAMED));
    unsigned first = wanted == SPLIT_TRAIN ? TRAINABLE
                     : divided             ? ONLY(wanted)
                                           : held_out | ONLY(SPLIT_UNNAMED);
    const unsigned choices[] = {first, held_out, TRAINABLE, ONLY(SPLIT_OTHER)};
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++)
        if (present & choices[i])
            return choices[i];
    return present;
}

/* By the file, under whatever name. */
static void find_evaluated(const Selection *selection, const Names *files, bool *found) {
    const Names *evaluated = selection->reading.evaluated;
    if (!evaluated || evaluated->count == 0)
        return;
    struct stat *theirs = NEW(struct stat, evaluated->count), own;
    for (int i = 0; i < evaluated->count; i++)
        (void)stat(evaluated->items[i], &theirs[i]);
    for (int i = 0; i < files->count; i++)
        for (int j = stat(files->items[i], &own) == 0 ? 0 : evaluated->count; j < evaluated->count;
             j++)
            found[i] |= own.st_ino == theirs[j].st_ino && own.st_dev == theirs[j].st_dev;
    free(theirs);
}

/* Where every file is evaluated, the user has named the same data twice. */
static void add_unless_evaluated(Selection *selection, const Names *files) {
    bool *evaluated = NEW(bool, files->count), all = true;
    find_evaluated(selection, files, evaluated);
    for (int i = 0; i < files->count; i++)
        all &= evaluated[i];
    for (int i = 0; i < files->count; i++) {
        bool left_out = evaluated[i] && !all && !selection->reading.legacy;
        names_add(left_out ? &selection->left_out[LEFT_EVALUATED] : &selection->files,
                  files->items[i]);
        if (evaluated[i] && !left_out)
            names_add(&selection->also_evaluated, files->items[i]);
    }
    free(evaluated);
}

static void leave_out(Selection *selection, const char *path, DataSplit split) {
    bool unexplained = split == SPLIT_OTHER && selection->reading.split == SPLIT_TRAIN;
    names_add(&selection->left_out[split == SPLIT_NOT_DATA ? LEFT_NOT_DATA
                                   : unexplained           ? LEFT_NO_SPLIT
                                                           : LEFT_OTHER_SPLIT],
              path);
}

static void note_held_out(Selection *selection, const char *path, DataSplit split) {
    if (selection->reading.split == SPLIT_TRAIN && split_is_held_out(split))
        names_add(&selection->held_out, path);
}

Status selection_add_folder(Selection *selection, const char *folder, const Names *files) {
    Status status = OK;
    SplitFiles all = {files->items, NEW(DataSplit, files->count), files->count,
                      strlen(path_join(folder, "").text)};
    Names chosen = {0};
    unsigned present = 0;
    selection->expanded = true;
    for (int i = 0; i < all.count; i++)
        all.splits[i] = SPLIT_UNNAMED;
    if (all.count > 0 && !selection->reading.legacy) {
        splits_by_descriptions(&all);
        TRY_OR_DONE(find_splits(&all));
    }
    for (int i = 0; i < all.count; i++)
        present |= ONLY(all.splits[i]);
    unsigned wanted = choose_splits(selection->reading.split, present);
    for (int i = 0; i < all.count; i++) {
        if (wanted & ONLY(all.splits[i])) {
            names_add(&chosen, files->items[i]);
            note_held_out(selection, files->items[i], all.splits[i]);
        } else {
            leave_out(selection, files->items[i], all.splits[i]);
        }
    }
    add_unless_evaluated(selection, &chosen);
done:
    names_free(&chosen);
    free(all.splits);
    return status;
}

void selection_add_matches(Selection *selection, const Names *files) {
    selection->expanded |= files->count > 0;
    add_unless_evaluated(selection, files);
}

void selection_add_file(Selection *selection, const char *path) {
    add_unless_evaluated(selection, &(Names){(char **)&path, 1});
}

/* An archive that is named for a split is meant to give that one. */
bool selection_takes_member(Selection *selection, SelectedArchive *archive, const char *member) {
    if (selection->reading.legacy)
        return true;
    DataSplit split = split_of_path(member), wanted = selection->reading.split;
    bool is_rival = split != split_of_name(path_name(archive->name).text) &&
                    (wanted == SPLIT_TRAIN ? split_is_held_out(split) : split == SPLIT_TRAIN);
    bool takes = split != SPLIT_NOT_DATA && !is_rival;
    if (takes)
        archive->taken |= ONLY(split);
    else
        leave_out(selection, path_format("%s:%s", archive->name, member).text, split);
    return takes;
}

void selection_end_archive(Selection *selection, const SelectedArchive *archive) {
    if (archive->taken & (archive->taken - 1))
        names_add(&selection->mixed, archive->name);
}

/* "2 files (a, b)". */
static Path listed(const Names *files) {
    Path text = path_format("%d file%s (", files->count, files->count == 1 ? "" : "s");
    for (int i = 0; i < files->count && i < SHOWN_NAMES; i++)
        text = path_format("%s%s%.300s", text.text, i ? ", " : "", files->items[i]);
    return path_format("%s%s)", text.text, files->count > SHOWN_NAMES ? ", ..." : "");
}

/* A pattern, or the shell's, may have caught a held-out split beside the training split. */
static void find_caught(const Selection *selection, Names *caught) {
    bool has_training = false;
    for (int i = 0; i < selection->files.count; i++) {
        const char *path = selection->files.items[i];
        Path tail = path_join(path_name(path_parent(path).text).text, path_name(path).text);
        DataSplit split = split_of_path(tail.text);
        has_training |= split == SPLIT_TRAIN;
        if (split_is_held_out(split))
            names_add(caught, path);
    }
    if (!has_training || selection->reading.split != SPLIT_TRAIN)
        names_free(caught);
}

static void log_read(const Selection *selection, const char *label) {
    Names caught = {0};
    find_caught(selection, &caught);
    const Names *held_out = caught.count ? &caught : &selection->held_out;
    if (selection->expanded)
        log_info("%s: reading %s", label, listed(&selection->files).text);
    if (selection->also_evaluated.count)
        log_warning("%s: %s will be both trained on and evaluated, so that the scores flatter the "
                    "model",
                    label, listed(&selection->also_evaluated).text);
    else if (held_out->count)
        log_warning("%s: reading %s named as a validation or test split", label,
                    listed(held_out).text);
    if (selection->mixed.count)
        log_warning(
            "%s: read members of more than one split from %s; once unpacked, a folder gives one",
            label, listed(&selection->mixed).text);
    names_free(&caught);
}

void selection_log(const Selection *selection, const char *label) {
    static const char *const reasons[] = {
        [LEFT_OTHER_SPLIT] = "of other splits",
        [LEFT_NO_SPLIT] = "beside the training split; a pattern such as 'FOLDER/*' takes them too",
        [LEFT_NOT_DATA] = "that are not the data itself",
        [LEFT_EVALUATED] = "of the evaluation sets"};
    log_read(selection, label);
    for (int reason = 0; reason < LEFT_REASON_COUNT; reason++) {
        const Names *files = &selection->left_out[reason];
        if (files->count)
            (reason == LEFT_NO_SPLIT ? log_warning : log_info)("%s: left out %s %s", label,
                                                               listed(files).text, reasons[reason]);
    }
}

void selection_free(Selection *selection) {
    names_free(&selection->files);
    names_free(&selection->also_evaluated);
    names_free(&selection->held_out);
    names_free(&selection->mixed);
    for (int reason = 0; reason < LEFT_REASON_COUNT; reason++)
        names_free(&selection->left_out[reason]);
}
