/* The candidates of a search, with the most promising at the front. */
#pragma once

#include "engine/plan/candidates.h"
#include "engine/plan/ranking.h"

/* What has been found out about a candidate, in that order. */
typedef enum {
    KNOWN_MESH, /* with this and the next, it stands for all that are on its mesh */
    KNOWN_MESH_FLOOR,
    KNOWN_NOTHING,
    KNOWN_TIME_FLOOR,
    KNOWN_PASSES, /* their memory, and a closer floor for the time */
    KNOWN_TIME,
    KNOWN_FIRST_RANK, /* all of rank 0's memory */
    KNOWN_ALL,
} Knowledge;

typedef struct {
    Strategy strategy;
    Knowledge known;
    Merit merit;   /* the best that it may have */
    StepTime time; /* before KNOWN_TIME, only a floor for its seconds */
    int mesh;      /* its place among the request's */
    Setting last_changed;
    int plan; /* with KNOWN_ALL, its place among the search's */
} Candidate;

/* It starts zeroed. */
typedef struct {
    Candidate *heap;
    int64_t count, capacity;
} CandidateQueue;

void candidate_queue_add(CandidateQueue *queue, Candidate candidate);
/* False if it is empty. Ties go to the earlier mesh, and then to the larger micro-batch. */
bool candidate_queue_take(CandidateQueue *queue, Candidate *first);
void candidate_queue_free(CandidateQueue *queue);
