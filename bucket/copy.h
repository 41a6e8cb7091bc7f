/* Copies within a store, which is how anything is moved there. Where the server cannot copy, the
 * bytes pass through this process, and a copy that is cut short may leave an empty object. */
#pragma once

#include "base/path.h"

Status copy_object(const char *from, const char *to);
/* The objects of these names in one folder to the same names in another, several at a time. */
Status copy_objects(const char *from, const char *to, const Names *names);
