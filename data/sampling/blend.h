/* The data that the flags name: its sources, their weights, and the rows of one part of each. */
#pragma once

#include "data/sampling/rows.h"
#include "data/sampling/sampler.h"
#include "engine/cli/options/options.h"

/* Of --split. */
typedef enum { PART_TRAIN, PART_VALIDATION, PART_TEST, PART_COUNT } Part;

typedef struct {
    int count;
    Dataset *datasets;
    Rows *rows;         /* after inputs_cut() */
    double *weights;    /* NULL to go by the numbers of rows */
    bool document_mask; /* of any source */
} Inputs;

TokenHints inputs_hints(const Options *options, int64_t vocabulary);
/* Refuses a --data-weights or a --split that makes no sense, without opening anything. */
Status inputs_check(const Options *options);

bool inputs_has_part(const Options *options, Part part);

/* Adds the files of --eval-data and --test-data, as far as they can be listed. */
void inputs_list_evaluated(const Options *options, int64_t vocabulary, bool legacy, Names *files);

/* `paths` are --data's, or where those were prepared. Close the inputs even if this fails. */
Status inputs_open(const Options *options, const Names *paths, int64_t vocabulary, Reading reading,
                   Inputs *inputs);
/* Makes the rows for the options' --seq-len, --split and --document-mask. */
Status inputs_cut(Inputs *inputs, const Options *options, Part part);
void inputs_close(Inputs *inputs);

int64_t inputs_rows(const Inputs *inputs);
uint64_t inputs_fingerprint(const Inputs *inputs);
/* A phase from step 1, with a source for each input. The caller frees it. */
Phase inputs_phase(const Inputs *inputs, const Options *options);
/* The ramps that the options ask for. */
Ramp options_batch_ramp(const Options *options);
Ramp options_length_ramp(const Options *options);
void inputs_log(const Inputs *inputs);
/* Its parts: which files are read and which left out, and which examples are cut. */
void inputs_log_files(const Dataset *dataset, const char *label);
void inputs_log_cuts(const Rows *rows, const char *label);
