/* Which checkpoint a launch starts from. Rank 0 decides, and every rank opens its choice. */
#pragma once

#include "checkpoint/sharded/reader.h"
#include "engine/run/files/folder.h"
#include "engine/train/config.h"

/* The parts of a run that can start afresh, in the order of --reset's list. */
enum { RESET_OPTIMIZER = 1, RESET_SCHEDULE = 2, RESET_DATA = 4 };

typedef struct {
    const char *from; /* "auto", "never" or a path */
    int64_t reset;    /* RESET_ bits */
    bool accept_changes;
} ResumeSettings;

typedef struct {
    bool found; /* false for a fresh start */
    Checkpoint checkpoint;
    bool branching; /* this launch carries out the request for a path or a reset */
    int64_t reset;  /* the parts that it resets */
    int64_t keep;   /* --keep, as this folder's newest checkpoint has it; AUTO for none */
    bool anew;      /* the request is a new one, though it reads like the last */
} Resume;

enum { NONE_TRIED = -1 };

/* Opens the next checkpoint to try. `tried` is the step of one that proved damaged. `resume` is
 * zeroed at first; close its checkpoint even if this fails. */
Status resume_find(const ResumeSettings *settings, const RunFolder *folder, Control *control,
                   int64_t tried, Resume *resume);
/* Whether it asks only to carry on. */
bool resume_is_plain(const ResumeSettings *settings);
/* The request for a path or a reset, as a checkpoint lists it; NULL for none. */
json_t *resume_request(const ResumeSettings *settings);
/* With what a later launch needs to know it again: its words, and what they led to. */
json_t *resume_request_in_full(const ResumeSettings *settings, const Resume *resume);

/* The settings that the checkpoint has saved; NULL for a fresh start. */
const json_t *resume_saved_settings(const Resume *resume);
/* The configuration's strategy, with `auto` resolved as the checkpoint has it if the ranks and the
 * sizes are the same, so that the same command repeats the bits. */
Strategy resume_strategy(const Resume *resume, const TrainerConfig *config);
