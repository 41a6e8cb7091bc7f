/* Keeps one copy of each corpus's tokens in a run's data folder.
 *
 * A folder of tokens is named for its corpus's names and times, so a corpus that is touched or
 * moved is prepared again. Where that gives the very files of an earlier folder, the new one is
 * dropped and the earlier one gains a mark of its name. Only a folder that no run has read is ever
 * deleted.
 */
#pragma once

#include "base/path.h"

/* Whether the tokens for `folder` have been made. */
bool prepared_copies_exist(const char *folder);
/* Before they are made. If that fails, abandon them. */
Status prepared_copies_begin(const char *folder);
void prepared_copies_abandon(const char *folder);
/* Before they are read, on every launch: gives the folder that holds them. */
Status prepared_copies_settle(const char *folder, Path *kept);
