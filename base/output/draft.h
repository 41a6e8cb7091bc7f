/* Output that appears whole or not at all: fill `partial`, then publish it.
 *
 * A new folder is drafted beside its place and renamed. A folder that exists is never replaced, so
 * it keeps its permissions and may be a mount point: it is drafted inside itself, and the files are
 * moved one by one. A plan of those moves is stored first. While it is there, draft_check_whole()
 * refuses the folder, and whoever opens the draft next carries the plan out. In a bucket every
 * draft lies beside its target, and is published by such a plan.
 */
#pragma once

#include "base/json.h"
#include "base/path.h"

/* Ends the name of a draft that is Tessera's by that name alone. */
#define DRAFT_SUFFIX ".tessera.partial"

/* Zeroed, it can be closed. */
typedef struct {
    Path target, partial;
    const char *writer; /* what a message calls another that holds the draft */
    bool locked;        /* so that two writers of one target do not mix their files */
    int lock;
    Lease *lease;                /* in place of those two, in a bucket */
    json_t *retired, *installed; /* the plan so far */
} Draft;

/* Whether there is one: inside the target, or where place_beside() says. */
bool draft_exists(const char *target, const char *suffix);
/* Takes the draft, with whatever an earlier launch left in it. Close it even if this fails. */
Status draft_open(const char *target, const char *suffix, const char *writer, Draft *draft);
Status draft_clear(const Draft *draft);
/* Hides it from other users. One that lies inside its target is hidden already. */
void draft_make_private(const Draft *draft);
/* Removes the draft, unless it is to be kept or is partly published. */
void draft_close(Draft *draft, bool keep);
/* Opens and closes it, which finishes or removes what an earlier launch left. */
Status draft_settle(const char *target, const char *suffix);

typedef enum {
    FATE_DELETE,
    FATE_SET_ASIDE,
    FATE_WITHHOLD, /* it stays, but is absent until its turn to be installed */
} Fate;

/* These two plan what happens in a target folder that exists. Names are paths from the folder. All
 * are retired, in the order of the calls, and then all are installed, each with the permissions of
 * the one that it replaces. */
void draft_retire(Draft *draft, const char *name, Fate fate);
void draft_install(Draft *draft, const char *name);
Status draft_publish(Draft *draft);

/* Moves a file or a folder into set-aside/ beside it, under a name that is free there and still
 * ends in `suffix`, and logs that. */
Status draft_set_aside(const char *target, const char *suffix);

/* Whether an entry of a target folder belongs to drafts or to the file system. */
bool draft_ignores(const char *name);
/* For readers: refuses a folder whose files are partly old and partly new. */
Status draft_check_whole(const char *folder);
