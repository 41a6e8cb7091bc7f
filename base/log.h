/* Progress and warnings, on standard error. In a job of several ranks only one of them speaks.
 * Each call gives one line, escaped as in escape.h, so any text may be passed. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Silences, or restores, everything below in this process. */
void log_set_quiet(bool quiet);

/* The columns of the terminal that standard error is; 0 if it is none, or cannot redraw a line. */
int log_terminal_width(void);

void log_info(const char *format, ...) PRINTF_LIKE(1);
void log_warning(const char *format, ...) PRINTF_LIKE(1);
/* On a terminal it is cut to fit, and the next line replaces it; elsewhere it is log_info(). */
void log_progress(const char *format, ...) PRINTF_LIKE(1);
void log_error(const char *message);
/* This thread's message, as an error unless `status` is only an interruption. */
void log_failure(Status status);

/* Figures as people read them. A result lasts until the end of the calling expression. */
typedef struct {
    char text[32];
} Figure;

Figure figure_bytes(int64_t bytes);    /* 1.5 GiB */
Figure figure_count(double count);     /* 40.4M */
Figure figure_flops(double rate);      /* 131.2 GFLOP/s */
Figure figure_seconds(double seconds); /* 3h50m */
