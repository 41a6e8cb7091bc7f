/* Recognises an export in a folder or an archive that exists. `present` and `files` are
 * inventories, as in stamp.h: of what is there, and of what an export wrote. */
#pragma once

#include "base/json.h"

bool export_is_archive(const char *target);
/* A model's or an adapter's. */
bool export_is_config(const char *name);

/* Whether the file by which an export signs itself is as one writes it. */
bool export_is_recognised(const char *target);
/* Refuses a folder that holds anything but an export. */
Status export_check_folder(const char *folder);

/* Of a folder, only the files with names that an export could have. The caller releases it. */
json_t *export_inventory(const char *target, bool checksums);
/* Whether the two have a file in common, or `files` is empty, and `present` has no other weights.
 */
bool export_stems_from(const json_t *present, const json_t *files);
/* The same, and none of the weights is missing. */
bool export_has_weights_of(const json_t *present, const json_t *files);
