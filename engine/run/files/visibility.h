/* Seeing a folder that rank 0 has just made on another host. */
#pragma once

#include "base/path.h"

/* An NFS client that has looked for a name in vain goes on saying "no such file" for up to a
 * minute, and this waits that out. A folder that is not shared at all is refused at once. */
Status folder_await(const char *folder);
