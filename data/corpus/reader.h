/* Reads one input into the feed. It tells each layer by its content, and unwraps compression and
 * archives down to text, JSON rows, CSV or a table. */
#pragma once

#include "data/corpus/feed.h"

enum { MAX_LAYERS = 8 };

/* Failures go to the feed; one comes back only if the work is to stop. */
Status reader_read(int descriptor, const char *name, Feed *feed);
