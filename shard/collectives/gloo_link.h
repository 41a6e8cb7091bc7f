/* Gloo's TCP transport behind a C interface: a full mesh over which one thread sends and receives.
 * Transfers between two ranks match in the order they were posted. */
#pragma once

#include "shard/collectives/collective.h"

typedef struct GlooLink GlooLink;

/* From here on the process ignores SIGPIPE. */
Status gloo_link_open(const CollectiveSettings *settings, GlooLink **link);
void gloo_link_close(GlooLink *link);

/* Posts all the transfers and waits for them, for at most the device's timeout each. */
Status gloo_link_run(GlooLink *link, const Transfer *transfers, int count);
/* Makes the current and every later run fail. May be called from any thread. */
void gloo_link_abort(GlooLink *link);
