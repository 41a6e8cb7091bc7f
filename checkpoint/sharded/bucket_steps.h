/* Checkpoints in a bucket, where nothing can be renamed. A step's objects lie under its final name
 * from the start, and its manifest is the commit: written last, and deleted first.
 *
 * While a step is being written or deleted, an object FOLDER/.pending/step-NNNNNNNN says so. Shards
 * without a manifest are removed only on that word, so what someone else put there never is.
 * `url` is a step's, as catalog_path() gives it.
 */
#pragma once

#include "base/path.h"

/* Before any of `ranks` uploads there, and after the manifest. */
Status bucket_step_begin(const char *url, int ranks);
Status bucket_step_end(const char *url);
/* Removes what the pending steps of a folder have left, and aborts their uploads. */
Status bucket_steps_tidy(const char *folder);

Status bucket_step_delete(const char *url);
/* Moves whatever is there, if anything, to a free name in the folder `aside`. */
Status bucket_step_set_aside(const char *url, const char *aside);

/* A bucket has no links, so the object LINK.txt holds the name of the step that `link` leads to.
 * The first leaves `name` empty if there is none. The second removes it for NULL. */
Status bucket_link_read(const char *link, Path *name);
Status bucket_link_write(const char *link, const char *name);
