/* A part of a stream of tokens as numbered passages. Each document is divided evenly into as few as
 * will fit, and a stream without boundaries is one document. Opening reads the documents' lengths,
 * and none of their tokens. */
#pragma once

#include "data/formats/dataset.h"

enum { MARK_DOCUMENTS = 256 };

typedef struct {
    Span part;    /* of the stream */
    int64_t room; /* the most tokens in a passage, beside those of the frame */
    /* The tokens with which a document begins and ends, such as [CLS] and [SEP]. */
    int64_t before, after;
} PassageSettings;

/* Zeroed, it is closed. */
typedef struct {
    Dataset *dataset;
    PassageSettings settings;
    Span documents; /* that lie in the part */
    int64_t *marks; /* [mark_count]: the passages before every MARK_DOCUMENTS documents */
    int64_t mark_count, count;
} Passages;

typedef struct {
    Span tokens, document; /* of the stream, and within the part */
} Passage;

/* The part is not empty. Close them even if this fails. */
Status passages_open(Dataset *dataset, const PassageSettings *settings, Passages *passages);
void passages_close(Passages *passages);

Status passages_find(const Passages *passages, int64_t index, Passage *passage);
