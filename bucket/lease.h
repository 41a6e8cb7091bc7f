/* One writer at a time in a part of a bucket, where nothing goes when its holder dies.
 *
 * The holder rewrites an object every two seconds, and removes it at the end. One that has been
 * still for ten is taken over, and so is that of a process on this host that is gone. Each write is
 * conditional on the version just read, so two takers cannot both win. A holder that was only
 * frozen, or cut off, learns that it has lost from lease_confirm(), before it writes.
 */
#pragma once

#include "base/remote.h"

/* A live holder, and keys that may not write, are ERROR_INPUT. `place` names what the lease is of,
 * in messages. */
Status lease_take(const char *url, const char *place, Lease **taken);
/* Both fail if it has been taken over, and may be called on any thread. The first asks nothing of
 * the server. After the second, no one else can take it for some seconds. */
Status lease_check(const Lease *lease);
Status lease_confirm(Lease *lease);
/* Takes NULL. */
void lease_release(Lease *lease);
