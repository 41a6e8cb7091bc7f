#include "checkpoint/sharded/bucket_steps.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/log.h"
#include "bucket/copy.h"
#include "bucket/listing.h"
#include "bucket/object.h"
#include "bucket/upload.h"
#include "checkpoint/sharded/format.h"
#include "data/tokenizer/files.h"

#define PENDING_FOLDER ".pending"

static Path marker_of(const char *url) {
    return path_format("%s/" PENDING_FOLDER "/%s", path_parent(url).text, path_name(url).text);
}

Status bucket_step_begin(const char *url, int ranks) {
    return json_save(marker_of(url).text, json_pack("{s:i}", "ranks", ranks));
}

Status bucket_step_end(const char *url) {
    return object_delete(marker_of(url).text);
}

/* Moves it out of the list, and says whether it was there. */
static bool take_manifest(Names *names) {
    for (int i = 0; i < names->count; i++)
        if (strcmp(names->items[i], MANIFEST_NAME) == 0) {
            free(names->items[i]);
            names->items[i] = names->items[--names->count];
            return true;
        }
    return false;
}

static bool is_saved_name(const char *name) {
    return fnmatch("@(shard-+([0-9]).zst|" CARRIED_NAME "|" TOKENIZER_FOLDER "/*)", name,
                   FNM_EXTMATCH) == 0;
}

static Status clear_unless_committed(const char *url) {
    Names names;
    Status status = bucket_list(url, LIST_DEEP, &names);
    bool is_committed = take_manifest(&names);
    for (int i = 0; i < names.count && !is_committed && status == OK; i++)
        if (is_saved_name(names.items[i]))
            status = object_delete(path_join(url, names.items[i]).text);
    names_free(&names);
    return status == OK ? bucket_step_end(url) : status;
}

static Status settle(const char *url) {
    json_t *marker;
    int64_t ranks = 0;
    Status status = json_read(marker_of(url).text, &marker);
    if (status != OK) /* someone else's file is left alone */
        return status == ERROR_INPUT ? OK : status;
    bool is_ours = json_need_integer(marker, "ranks", 0, INT32_MAX, &ranks) == OK;
    json_decref(marker);
    for (int rank = 0; is_ours && rank < ranks; rank++)
        upload_abort_abandoned(path_format("%s/" SHARD_NAME, url, rank).text);
    if (is_ours && ranks > 0)
        upload_abort_abandoned(path_join(url, CARRIED_NAME).text);
    return is_ours ? clear_unless_committed(url) : OK;
}

Status bucket_steps_tidy(const char *folder) {
    Names names;
    Status status = folder_list(path_join(folder, PENDING_FOLDER).text, &names);
    for (int i = 0; i < names.count && status == OK; i++)
        status = settle(path_join(folder, names.items[i]).text);
    names_free(&names);
    return status;
}

Status bucket_step_delete(const char *url) {
    TRY(bucket_step_begin(url, 0));
    TRY(object_delete(path_join(url, MANIFEST_NAME).text));
    return clear_unless_committed(url);
}

static Status find_free_name(const char *aside, const char *name, Path *url) {
    *url = path_join(aside, name);
    for (int copy = 2;; copy++) {
        Names names;
        TRY(bucket_list(url->text, LIST_ANY, &names));
        bool is_free = names.count == 0;
        names_free(&names);
        if (is_free)
            return OK;
        *url = path_format("%s/%s.%d", aside, name, copy);
    }
}

static Status move(const char *from, const char *to, Names *names) {
    Path manifest = path_join(from, MANIFEST_NAME);
    bool is_committed = take_manifest(names);
    TRY(bucket_step_begin(to, 0));
    TRY(copy_objects(from, to, names));
    if (is_committed)
        TRY(copy_object(manifest.text, path_join(to, MANIFEST_NAME).text));
    TRY(bucket_step_end(to));
    TRY(bucket_step_begin(from, 0));
    TRY(object_delete(manifest.text));
    for (int i = 0; i < names->count; i++)
        TRY(object_delete(path_join(from, names->items[i]).text));
    log_info("set %s aside as %s", path_name(from).text, to);
    return bucket_step_end(from);
}

Status bucket_step_set_aside(const char *url, const char *aside) {
    Names names;
    Path target;
    Status status = bucket_list(url, LIST_DEEP, &names);
    if (names.count > 0) {
        TRY_OR_DONE(bucket_steps_tidy(aside));
        TRY_OR_DONE(find_free_name(aside, path_name(url).text, &target));
        status = move(url, target.text, &names);
    }
done:
    names_free(&names);
    return status;
}

Status bucket_link_read(const char *link, Path *name) {
    Path url = path_format("%s.txt", link);
    ObjectInfo info;
    *name = (Path){""};
    TRY(object_find(url.text, &info));
    TRY(object_read(url.text, &info, 0, name->text, min64(info.bytes, PATH_MAX)));
    if (info.exists && fnmatch("step-+([0-9])\n", name->text, FNM_EXTMATCH) != 0)
        return fail(ERROR_INPUT, "Tessera did not write %s", url.text);
    name->text[strcspn(name->text, "\n")] = '\0';
    return OK;
}

Status bucket_link_write(const char *link, const char *name) {
    Path url = path_format("%s.txt", link), text = path_format("%s\n", name ? name : "");
    return name ? object_put(url.text, text.text, (int64_t)strlen(text.text))
                : object_delete(url.text);
}
