#include "engine/run/files/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "engine/run/files/owner.h"

static const double BEAT_SECONDS = 1, POLL_SECONDS = 0.02;
/* A job that was just killed may take this long to be gone. */
static const double DYING_SECONDS = 1.5;

static Status refuse(const FolderLock *lock) {
    return fail(ERROR_INPUT, "another job is running in %s; stop it first, or give another folder",
                path_parent(lock->path.text).text);
}

static void *beat(void *context) {
    FolderLock *lock = context;
    pthread_mutex_lock(&lock->mutex);
    while (!lock->releasing)
        if (!clock_wait(&lock->changed, &lock->mutex, clock_now() + BEAT_SECONDS))
            futimens(lock->descriptor, NULL);
    pthread_mutex_unlock(&lock->mutex);
    return NULL;
}

/* Takes the descriptor over. */
static Status hold(FolderLock *lock, int descriptor, LockResult result) {
    if (result == LOCK_UNSUPPORTED)
        log_warning(
            "the file system of %s has no locks, so a second job there would not be noticed",
            path_parent(lock->path.text).text);
    lock->descriptor = descriptor;
    pthread_mutex_init(&lock->mutex, NULL);
    clock_condition_init(&lock->changed);
    lock->held = result != LOCK_BUSY && pthread_create(&lock->heart, NULL, beat, lock) == 0;
    if (lock->held)
        return OK;
    close(descriptor);
    return result == LOCK_BUSY
               ? refuse(lock)
               : fail(ERROR_SYSTEM, "cannot start a thread for %s", lock->path.text);
}

/* Opening makes NFS ask the server. */
static double touched_at(const char *path) {
    struct stat info = {0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor >= 0) {
        fstat(descriptor, &info);
        close(descriptor);
    }
    return (double)info.st_mtim.tv_sec + 1e-9 * (double)info.st_mtim.tv_nsec;
}

/* Only its changes count, because the hosts' clocks differ. A job of a version that has no
 * heartbeat still writes its status. */
static double sign_of_life(const FolderLock *lock) {
    return touched_at(lock->path.text) +
           touched_at(path_join(path_parent(lock->path.text).text, STATUS_FILE).text);
}

/* Of two jobs that do this at once, the one whose file is there after a beat has won. */
static Status take_from_the_dead(FolderLock *lock) {
    log_warning(
        "%s is held by a job that shows no life, as on a host that has died; taking it over",
        lock->path.text);
    if (unlink(lock->path.text) != 0 && errno != ENOENT)
        return fail_errno(ERROR_INPUT, "cannot remove %s", lock->path.text);
    TRY(lock_create(lock, path_parent(lock->path.text).text));
    clock_sleep(BEAT_SECONDS);
    return lock_check(lock) == OK ? OK : refuse(lock);
}

Status lock_take(FolderLock *lock, const char *folder, double patience) {
    lock->path = path_join(folder, LOCK_FILE);
    int descriptor = open(lock->path.text, O_RDWR | O_CLOEXEC);
    if (descriptor < 0)
        return errno == ENOENT ? OK : fail_errno(ERROR_INPUT, "cannot open %s", lock->path.text);
    LockResult result = file_lock(descriptor, true);
    double began = clock_now(), life = result == LOCK_BUSY ? sign_of_life(lock) : 0;
    for (bool announced = false; result == LOCK_BUSY; result = file_lock(descriptor, true)) {
        double waited = clock_now() - began;
        if (waited > DYING_SECONDS && sign_of_life(lock) != life)
            break;
        if (waited > DYING_SECONDS + 2 * BEAT_SECONDS + patience) {
            close(descriptor);
            return take_from_the_dead(lock);
        }
        if (waited > DYING_SECONDS + 2 * BEAT_SECONDS && !announced) {
            log_info("%s is locked; waiting %.0f s for a sign of life from its job", folder,
                     patience);
            announced = true;
        }
        clock_sleep(announced ? BEAT_SECONDS : POLL_SECONDS);
    }
    return hold(lock, descriptor, result);
}

Status lock_create(FolderLock *lock, const char *folder) {
    if (lock->held)
        return OK;
    lock->path = path_join(folder, LOCK_FILE);
    int descriptor = open(lock->path.text, O_RDWR | O_CLOEXEC | O_CREAT | O_EXCL, 0666);
    if (descriptor < 0)
        return errno == EEXIST ? refuse(lock)
                               : fail_errno(ERROR_INPUT, "cannot create %s", lock->path.text);
    return hold(lock, descriptor, file_lock(descriptor, true));
}

Status lock_check(const FolderLock *lock) {
    struct stat named, held;
    if (!lock->held || stat(lock->path.text, &named) != 0)
        return OK;
    if (fstat(lock->descriptor, &held) == 0 ? held.st_ino == named.st_ino : errno != ESTALE)
        return OK;
    return fail(ERROR_SYSTEM,
                "another job has taken %s over, so this one writes nothing more there",
                path_parent(lock->path.text).text);
}

void lock_release(FolderLock *lock) {
    if (!lock->held)
        return;
    pthread_mutex_lock(&lock->mutex);
    lock->releasing = true;
    pthread_cond_signal(&lock->changed);
    pthread_mutex_unlock(&lock->mutex);
    pthread_join(lock->heart, NULL);
    pthread_cond_destroy(&lock->changed);
    pthread_mutex_destroy(&lock->mutex);
    close(lock->descriptor);
    *lock = (FolderLock){0};
}
