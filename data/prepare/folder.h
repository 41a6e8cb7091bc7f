/* The folder that prepare fills. It is built as a draft, where a later
 * launch finds the shards that were finished, and appears whole or not at all. */
#pragma once

#include "base/output/draft.h"
#include "data/chat/chat_settings.h"
#include "data/chat/conversation.h"
#include "data/corpus/batches/batch.h"

#define HOLDOUT_FOLDER "holdout"

enum { PART_TRAINING, PART_HOLDOUT, PART_COUNT };

/* All that the rest of the work depends on. */
typedef struct {
    Position next;
    int64_t shards[PART_COUNT], documents[PART_COUNT], tokens[PART_COUNT];
    int64_t trained, empty, skipped_rows, skipped_files, cuts;
    int64_t unwanted;                /* rows that say not to train on them */
    int64_t divided;                 /* rows of several documents */
    int64_t further;                 /* examples that conversations gave beyond their first */
    int64_t pairs;                   /* each is two of the documents, and one of `further` */
    int64_t without_target;          /* examples */
    int64_t omitted[OMISSION_COUNT]; /* conversations from which the template left that out */
    int64_t kinds;                   /* a bit for each DocumentKind that there has been */
    uint64_t effects;                /* as in documents/effects.h */
    int32_t wide;                    /* ids take 32 bits */
    ChatDate date;                   /* that the template is given; zeros if it takes none */
} PrepareProgress;

typedef struct {
    const char *out;
    Draft draft;
    bool overwrite;
    /* [inputs]: of the settings and the inputs up to each; 0 from the first pipe on */
    uint64_t *identities;
    int input_count;
    bool resumable;
} Folder;

/* `settings` is a hash of all that shapes the output. Gives the progress of an earlier launch if
 * that had the same and its inputs have not changed, or else zeros. Close it even if this fails. */
Status folder_open(const char *out, const Names *inputs, uint64_t settings, bool may_skip,
                   bool overwrite, Folder *folder, PrepareProgress *progress);
/* Call it once the shards that `progress` counts are closed. */
Status folder_record(Folder *folder, const PrepareProgress *progress);
/* Shards already at `out` are replaced only by equal ones, or with `overwrite`. A file there that
 * prepare cannot be shown to have written is then set aside, and so is the `tokenizer` that was
 * given, which may be NULL. */
Status folder_publish(Folder *folder, const char *tokenizer);
/* Takes one that is zeroed too. Removes unfinished work, unless another launch can carry it on. */
void folder_close(Folder *folder);

Path folder_part(const Folder *folder, int part);
