/* How output is known again. An inventory is a JSON object with a checksum for each file's name. A
 * stamp is a JSON object in an extended attribute of the output, so that the files themselves
 * depend only on what they hold. Many file systems and most copies drop it, so without one nothing
 * may be lost. In a bucket it is an object beside the output. */
#pragma once

#include "base/json.h"

/* A stamp's key for the inventory of what was written. */
#define STAMP_FILES "files"

/* Adds `folder`'s file `name`. What is no readable, regular file gets a value that equals no
 * checksum. */
void inventory_add(json_t *inventory, const char *folder, const char *name);
/* Whether both have the file, with the same content. Either may be NULL. */
bool inventory_agrees(const json_t *one, const json_t *other, const char *name);

/* NULL if there is none. The caller releases it. */
json_t *stamp_read(const char *path);
/* Releases `stamp`. Its inventory is left out where the file system has no room for that. */
void stamp_write(const char *path, json_t *stamp);
