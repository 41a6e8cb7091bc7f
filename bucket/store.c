#include "bucket/store.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "bucket/copy.h"
#include "bucket/lease.h"
#include "bucket/listing.h"
#include "bucket/object.h"
#include "bucket/upload.h"
#include "bucket/url.h"

struct RemoteFile {
    Upload *upload; /* NULL for one that is being read, which has the rest */
    Path url;
    ObjectInfo info;
    LIST_ENTRY(RemoteFile) link;
};

static LIST_HEAD(, RemoteFile) being_read;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* Why this thread was told that something exists when the store had not said so. */
static _Thread_local Failure doubt;

static Status raise_doubt(void) {
    Status status = failure_raise(&doubt);
    doubt.status = OK;
    return status;
}

static bool is_folder(const char *url) {
    Names names = {0};
    if (doubt.status != OK || !*bucket_key(url).text)
        return true;
    failure_keep(&doubt, bucket_list(url, LIST_ANY, &names));
    bool found = names.count > 0;
    names_free(&names);
    return found || doubt.status != OK;
}

/* Keys that are limited to `run/` may not ask for the object `run`, and perhaps not list it. Then
 * it is no concern of theirs, provided that they may list the folder. */
static Status find_by_listing(const char *url, bool *listed) {
    Reply reply;
    Status status = bucket_lists_key(url, listed, &reply);
    return reply.status == HTTP_FORBIDDEN ? OK : error_context(status, "cannot list %s", url);
}

static bool exists(const char *url) {
    ObjectInfo info = {0};
    if (doubt.status == OK && *bucket_key(url).text) {
        Status status = object_find(path_absolute(url).text, &info);
        failure_keep(&doubt, info.is_forbidden ? find_by_listing(url, &info.exists) : status);
    }
    return info.exists || is_folder(url);
}

static Status list(const char *url, Names *names) {
    TRY(raise_doubt());
    return bucket_list(url, LIST_ENTRIES, names);
}

static Status remove_all(const char *url) {
    TRY(raise_doubt());
    Names names;
    Status status = bucket_list(url, LIST_DEEP, &names);
    Path prefix = bucket_url_of(url, bucket_prefix(url).text);
    for (int i = 0; i < names.count && status == OK; i++)
        status = object_delete(path_format("%s%s", prefix.text, names.items[i]).text);
    names_free(&names);
    return status == OK && *bucket_key(url).text ? object_delete(path_absolute(url).text) : status;
}

static Status move(const char *from, const char *to) {
    TRY(raise_doubt());
    Names names;
    Path source = path_absolute(from), target = path_absolute(to);
    TRY(bucket_list(from, LIST_DEEP, &names));
    Status status = names.count ? copy_objects(source.text, target.text, &names)
                                : copy_object(source.text, target.text);
    for (int i = 0; i < names.count && status == OK; i++)
        status = object_delete(path_join(source.text, names.items[i]).text);
    if (status == OK && names.count == 0)
        status = object_delete(source.text);
    names_free(&names);
    return status;
}

static Status try_writing(const char *url) {
    TRY(raise_doubt());
    Reply reply;
    Status status = request_send(&(Request){.method = "PUT", .url = url}, &reply);
    if (status == OK)
        status = request_send(&(Request){.method = "DELETE", .url = url}, &reply);
    return error_context(status != OK && request_was_refused(&reply) ? ERROR_INPUT : status,
                         "cannot write and remove %s", url);
}

static Status open_file(const char *url, RemoteFile **file, int64_t *bytes) {
    TRY(raise_doubt());
    ObjectInfo info;
    TRY(object_find(path_absolute(url).text, &info));
    if (!info.exists)
        return fail(ERROR_INPUT, "cannot open %s: No such object", url);
    *file = NEW(RemoteFile, 1);
    **file = (RemoteFile){.url = path_absolute(url), .info = info};
    *bytes = info.bytes;
    pthread_mutex_lock(&mutex);
    LIST_INSERT_HEAD(&being_read, *file, link);
    pthread_mutex_unlock(&mutex);
    return OK;
}

static Status read_file(const RemoteFile *file, int64_t offset, void *data, int64_t bytes) {
    TRY(raise_doubt());
    return object_read(file->url.text, &file->info, offset, data, bytes);
}

static Status create_file(const char *url, RemoteFile **file) {
    TRY(raise_doubt());
    *file = NEW(RemoteFile, 1);
    (*file)->upload = upload_open(url);
    return OK;
}

static void expect(RemoteFile *file, int64_t bytes) {
    upload_expect(file->upload, bytes);
}

static Status append(RemoteFile *file, const void *data, int64_t bytes) {
    return upload_append(file->upload, data, bytes);
}

static Status finish(RemoteFile *file) {
    return upload_finish(file->upload);
}

static void close_file(RemoteFile *file) {
    pthread_mutex_lock(&mutex);
    if (!file->upload)
        LIST_REMOVE(file, link);
    pthread_mutex_unlock(&mutex);
    upload_close(file->upload);
    free(file);
}

bool bucket_is_being_read(const char *url) {
    Path wanted = path_absolute(url);
    pthread_mutex_lock(&mutex);
    const RemoteFile *file = LIST_FIRST(&being_read);
    while (file && strcmp(file->url.text, wanted.text) != 0)
        file = LIST_NEXT(file, link);
    pthread_mutex_unlock(&mutex);
    return file;
}

const RemoteStore bucket_store = {.exists = exists,
                                  .is_folder = is_folder,
                                  .list = list,
                                  .remove = remove_all,
                                  .move = move,
                                  .try_writing = try_writing,
                                  .lock = lease_take,
                                  .confirm = lease_confirm,
                                  .unlock = lease_release,
                                  .open = open_file,
                                  .read = read_file,
                                  .create = create_file,
                                  .expect = expect,
                                  .append = append,
                                  .finish = finish,
                                  .close = close_file};
