/* Files of tokens, in name order, as one stream and one list of documents. Only a few of them are
 * open at once, and one thread reads at a time. */
#pragma once

#include "data/formats/dataset_watch.h"
#include "data/formats/token_file.h"
#include "data/selection/selection.h"

/* A place in the stream and in the list. */
typedef struct {
    int64_t tokens, documents;
} Extent;

typedef struct {
    char *name; /* as it was given */
    TokenHints hints;
    Selection selection;
    Extent *starts;   /* by file, and then the end */
    TokenFile *files; /* by file */
    int *recent;      /* a ring of the open ones */
    int64_t opened;
    int caching; /* the one open file that may hold a cache; -1 for none */
    DatasetWatch watch;
    int64_t most_open_bytes[2]; /* of any one file, by whether it caches */
    int64_t resting_bytes;      /* of all files together */

    const char *format; /* of the first file */
    int64_t tokens;
    int64_t documents;            /* 0 unless every file stores its boundaries */
    bool masked, shifted, paired; /* as a TokenFile's; all files agree */
    bool apart;                   /* its documents are kept apart unless the user says otherwise */
    char tokenizer[32];           /* its fingerprint; empty if the files do not say */
    int tokenizer_file;           /* one that does */
    /* Its name, where the user says it instead of the files; or NULL. */
    const char *given_tokenizer;
    /* Of the length and of tokens from all along the data, so it is quick at any size, and does
     * not depend on the format, the path or how the stream is cut into files. */
    uint64_t fingerprint;
    int64_t zeros_at; /* a place where thousands of them were all 0, or -1 */
} Dataset;

/* An id outside the vocabulary is an error wherever it is read, with its file and position. */
Status dataset_open(const char *name, TokenHints hints, Reading reading, Dataset *dataset);
/* Closes its files until they are next read. */
void dataset_rest(Dataset *dataset);
void dataset_close(Dataset *dataset);

/* The most memory that its files hold, open or resting. */
int64_t dataset_open_bytes(const Dataset *dataset);

/* What has been read may be used only once this has passed. It fails if a file that was read has
 * changed, which explains any failure of the `reading`; otherwise it returns that status. It sets
 * `read_again`, which may be NULL, as file_watch_check() sets `disturbed`. */
Status dataset_check(Dataset *dataset, Status reading, bool *read_again);

/* Where `prepare` would have left the tokenizer's files. */
Path dataset_tokenizer_folder(const Dataset *dataset);

Status dataset_read(Dataset *dataset, int64_t first, int64_t count, int32_t *tokens);
/* As a format's read_example(), but `tokens` needs no more room. */
Status dataset_read_example(Dataset *dataset, int64_t first, int64_t count, int32_t *tokens,
                            int32_t *targets);
/* Their spans of the stream. */
Status dataset_read_documents(Dataset *dataset, int64_t first, int64_t count, Span *spans);
/* The document that holds a token of a stream that is not masked. */
Status dataset_find_document(Dataset *dataset, int64_t token, int64_t *document);

/* How many of an example's tokens have a target, trained on or not. */
static inline int64_t dataset_positions(const Dataset *dataset, Span example) {
    return example.count > 0 ? example.count - !dataset->shifted : 0;
}
