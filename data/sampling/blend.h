/* A blend of data sets: its sources, their weights, and the rows of one part of each. */
#pragma once

#include "base/auto.h"
#include "data/sampling/rows.h"
#include "data/sampling/sampler.h"

typedef enum { PART_TRAIN, PART_VALIDATION, PART_TEST, PART_COUNT } Part;

const char *part_name(Part part);

/* The lists are numbers with commas between, as the flags take them, or NULL. */
typedef struct {
    const char *weights; /* a share of the samples for each source */
    const char *split;   /* a share of each source for each Part */
    int token_bytes;     /* of bare tokens; 0 to go by the vocabulary */
} BlendSettings;

typedef struct {
    const char *split;
    int count;
    Dataset *datasets;
    ExampleSource *examples; /* all zeros where the samples are rows */
    Rows *rows;              /* after blend_cut() */
    double *weights;         /* NULL to go by the numbers of rows */
    bool document_mask;      /* of any source */
} Blend;

typedef struct {
    int64_t seq_len;
    int64_t document_mask; /* true, false, or AUTO for what suits each source */
    bool unpacked;         /* as a RowSettings' */
} RowShape;

TokenHints blend_hints(const BlendSettings *settings, int64_t vocabulary);
/* Refuses settings that make no sense, without opening anything. With 0 sources, any number of
 * weights passes. */
Status blend_check(const BlendSettings *settings, int sources);
bool blend_has_part(const BlendSettings *settings, Part part);

/* Close the blend even if this fails. */
Status blend_open(const BlendSettings *settings, const Names *paths, int64_t vocabulary,
                  Reading reading, Blend *blend);
/* Opens one source, and leaves `examples` zeroed if its samples are rows. Examples that are not
 * made of stored tokens need only a `dataset` with its name, format and selection. Both are closed
 * with the blend, the examples first, even if this fails. */
typedef Status BlendOpener(void *context, const char *path, Dataset *dataset,
                           ExampleSource *examples);
Status blend_open_with(const BlendSettings *settings, const Names *paths, BlendOpener *open,
                       void *context, Blend *blend);
/* Makes the rows, or makes them again. */
Status blend_cut(Blend *blend, RowShape shape, Part part);
void blend_close(Blend *blend);

/* The documents in each sample; 0 where those are rows. */
int blend_documents(const Blend *blend);
/* Of the documents that it draws, with seq_len for a source that does not know; 0 for rows. */
double blend_mean_length(const Blend *blend);
/* Whether any of its rows are packed from examples. */
bool blend_has_examples(const Blend *blend);
int64_t blend_rows(const Blend *blend);
/* The most memory that its open files hold. */
int64_t blend_open_bytes(const Blend *blend);
uint64_t blend_fingerprint(const Blend *blend);
/* `phase`, which has its sizes and its order, from step 1 and with the blend's sources. The caller
 * frees it. */
Phase blend_phase(const Blend *blend, Phase phase);

void blend_log(const Blend *blend);
/* Its parts: which files are read and which left out, and which examples are cut. */
void blend_log_files(const Dataset *dataset, const char *label);
void blend_log_cuts(const Rows *rows, const char *label);
