/* Splitting patterns, written for Oniguruma and run by PCRE2. Syntax that the two read differently
 * is refused, as is any that looks behind, so a match depends only on the text from its start. */
#pragma once

#include "base/buffers.h"

/* Threads may share a Pattern; each has its own Matcher. */
typedef struct Pattern Pattern;
typedef struct Matcher Matcher;

Status pattern_compile(const char *source, bool literal, Pattern **pattern);
Matcher *matcher_create(const Pattern *pattern);
/* These take NULL too. */
void pattern_free(Pattern *pattern);
void matcher_destroy(Matcher *matcher);

/* Sets the text to search, which must stay in place. Unless it is `whole`, more may follow. */
void matcher_begin(Matcher *matcher, const char *text, int64_t bytes, bool whole);

/* Where `end` equals `start` there is no certain match, and none can begin before `start`. */
typedef struct {
    int64_t start, end;
} Match;

Status matcher_find(Matcher *matcher, int64_t from, Match *match);
