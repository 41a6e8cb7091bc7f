/* One job at a time in a folder: a lock on its file .lock.
 *
 * The kernel drops the lock of a process that dies, but a file server may hold a dead host's for
 * good. So the holder touches the file every second, and a job that sees no such heartbeat replaces
 * the file. A holder that was only frozen learns of that from lock_check(), before it writes.
 */
#pragma once

#include <pthread.h>

#include "base/path.h"

/* Zeroed, it is not held. */
typedef struct {
    Path path;
    bool held;
    int descriptor;
    pthread_t heart;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool releasing;
} FolderLock;

/* Takes the lock of a folder that a job has used before, and otherwise does nothing. A holder that
 * shows no life for `patience` seconds is taken for dead. */
Status lock_take(FolderLock *lock, const char *folder, double patience);
/* Takes the lock that lock_take() did not find. It is refused if a job has come since. */
Status lock_create(FolderLock *lock, const char *folder);
/* Fails if another job has taken the lock over. On any thread. */
Status lock_check(const FolderLock *lock);
void lock_release(FolderLock *lock);
