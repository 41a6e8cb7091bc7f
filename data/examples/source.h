/* A source of examples, for an objective whose samples are not rows of one length.
 *
 * An example is one document, as for masked LM, or two, as a pair of preferences is. It is a pure
 * function of its index, an epoch and a seed, so masks can be drawn afresh in each epoch, alike on
 * any mesh and after a resume. One thread uses a source at a time.
 */
#pragma once

#include <math.h>

#include "data/formats/readers/token_format.h"

enum { EXAMPLE_MAX_DOCUMENTS = 2 };

/* The arrays are the reader's to fill, with the documents end to end. Each has room for the cut's
 * seq_len tokens of every document. */
typedef struct {
    int32_t *ids;
    int32_t *targets; /* what the head is to give at each token, or NO_TARGET */
    int32_t *types;   /* zeros on entry */
    int32_t lengths[EXAMPLE_MAX_DOCUMENTS]; /* from 1 to seq_len; the chosen answer's is first */
    int32_t label;                          /* of the whole example; NO_TARGET on entry */
} Example;

/* Evaluation reads epoch 0 with seed 0, whatever the run's seed is. */
typedef struct {
    int64_t index, epoch;
    uint64_t seed;
} ExampleDraw;

typedef struct {
    int64_t seq_len; /* of a document, at most */
    double from, to; /* the part, as shares of the whole */
} ExampleCut;

/* Its part of so many tokens or examples. */
static inline Span example_cut_part(const ExampleCut *cut, int64_t whole) {
    int64_t first = llround(cut->from * (double)whole);
    return (Span){first, llround(cut->to * (double)whole) - first};
}

/* What a cut holds. */
typedef struct {
    int64_t count;
    uint64_t fingerprint; /* of all that decides the examples but the draw */
    double mean_length;   /* of a document; an estimate will do, or 0 where it is not known */
    int64_t longest;      /* no document is longer, whatever seq_len is; or 0 likewise */
    int64_t block;        /* as a PhaseSource's */
} ExampleCensus;

/* A kind of source. The last three may be NULL. */
typedef struct {
    int documents; /* in each example */
    /* Chooses the examples that are read from now on. It refuses a part that has none. */
    Status (*cut)(void *state, const ExampleCut *cut, ExampleCensus *census);
    Status (*read)(void *state, ExampleDraw draw, Example *example);
    void (*close)(void *state);
    /* As dataset_check(). Without it, that is called on the source's data set. */
    Status (*check)(void *state, Status reading, bool *read_again);
    /* The most memory that it holds, beside its data set's. */
    int64_t (*open_bytes)(const void *state);
    /* Says what the cut has shortened or left out, in lines that begin "`label`: ". */
    void (*log)(const void *state, const char *label);
} ExampleReader;

/* Zeroed, it is closed. */
typedef struct {
    const ExampleReader *reader;
    void *state;
} ExampleSource;
