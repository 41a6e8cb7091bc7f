/* Small collectives over the control channel. Every rank calls them in the same order per tag; they
 * fail only if the job has. */
#pragma once

#include "shard/cluster/control.h"

/* Gives rank 0 every rank's `bytes` in `all`, which other ranks do not need. */
Status agree_gather(Control *control, const char *tag, const void *mine, int64_t bytes, void *all);
/* Gives every rank the `bytes` that rank 0 has in `data`. */
Status agree_broadcast(Control *control, const char *tag, void *data, int64_t bytes);
/* Replaces each value with the largest that any rank has. */
Status agree_on_maximum(Control *control, const char *tag, int64_t *values, int count);
/* The same in four parts, for ranks that go on working between them. Every rank calls each, and
 * several votes under one tag may be under way. Counting raises rank 0's values to those of the
 * oldest ballots that were cast, and reading gives the oldest values that it announced. Only those
 * two wait. */
void agree_cast(Control *control, const char *tag, const int64_t *values, int count);
Status agree_count(Control *control, const char *tag, int64_t *values, int count);
void agree_announce(Control *control, const char *tag, const int64_t *values, int count);
Status agree_read(Control *control, const char *tag, int64_t *values, int count);
/* A barrier. */
Status agree_to_go_on(Control *control, const char *tag);
/* For failures that the job may survive. Takes this rank's `status` with its message, and gives
 * every rank the first failure in `outcome`, or OK. */
Status agree_on_outcome(Control *control, const char *tag, Status status, Failure *outcome);
