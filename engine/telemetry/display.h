/* What a person sees of a run: a bar on a terminal, lines of averages in a log, and a summary. */
#pragma once

#include "engine/telemetry/report.h"

typedef struct {
    char key[80];
    double loss, accuracy;
    int64_t step;
} LastScore;

typedef struct {
    Tally launch, interval; /* the interval is since the last line */
    double last_line, last_bar;
    double typical_seconds, typical_tokens, typical_flops; /* running means for a step */
    double first_loss, last_loss;
    LastScore *scores;
    int score_count;
} Display;

/* Returns whether an interval of --log-every ended with this step, and if so gives it. */
bool display_step(Display *display, const StepReport *report, const RunFacts *facts,
                  Tally *interval);
/* Only a step's scores, which the summary repeats. */
void display_scores(Display *display, const StepReport *report);
void display_score(const Score *score, int64_t step);
/* `initial_loss` is NaN where there is none. */
void display_summary(const Display *display, const RunFacts *facts, double initial_loss);
void display_free(Display *display);
