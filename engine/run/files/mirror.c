#include "engine/run/files/mirror.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "bucket/object.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/telemetry/lines.h"

#define PART_NAME "part-%06lld"
#define PART_BYTES (256 * KIB)
/* Late scores are written over the end of the last line. */
enum { AMENDED_BYTES = 2 };

static Path part_url(const Mirror *mirror, int64_t part) {
    return path_format("%s/" MIRROR_FOLDER "/" PART_NAME, mirror->folder->checkpoints.text,
                       (long long)part);
}

static Status count_parts(const Mirror *mirror, int64_t *count) {
    Names names;
    TRY(folder_list(path_join(mirror->folder->checkpoints.text, MIRROR_FOLDER).text, &names));
    *count = 0;
    for (int i = 0; i < names.count; i++)
        *count += strcmp(names.items[i], path_format(PART_NAME, (long long)*count).text) == 0;
    names_free(&names);
    return OK;
}

/* Whether the file agrees with a part as far as both go. */
static Status compare_part(const Mirror *mirror, const File *own, int64_t part, int64_t *bytes,
                           bool *same) {
    char *theirs, *ours;
    TRY(file_load(part_url(mirror, part).text, PART_BYTES, &theirs, bytes));
    int64_t shared = max64(0, min64(*bytes, own->bytes - part * PART_BYTES));
    ours = NEW(char, shared + 1);
    Status status = file_read(own, part * PART_BYTES, ours, shared);
    *same = memcmp(ours, theirs, (size_t)shared) == 0;
    free(ours);
    free(theirs);
    return status;
}

static Status download(const Mirror *mirror, int64_t parts, const char *path) {
    Path partial = path_format("%s/.%s.partial", path_parent(path).text, path_name(path).text);
    File file;
    Status status = file_create(partial.text, &file);
    for (int64_t part = 0, bytes; part < parts && status == OK; part++) {
        char *text;
        TRY_OR_DONE(file_load(part_url(mirror, part).text, PART_BYTES, &text, &bytes));
        status = file_append(&file, text, bytes);
        free(text);
    }
    if (status == OK)
        status = file_finish(&file);
done:
    file_close(&file);
    return status == OK ? path_commit(partial.text, path) : status;
}

/* Lines hold timings, so two files that agree on the last part that they share agree before it. */
static Status restore_metrics(Mirror *mirror, int64_t parts) {
    Path path = path_join(mirror->folder->path.text, METRICS_FILE);
    File own = {0};
    Status status;
    bool same;
    int64_t bytes;
    if (path_exists(path.text))
        TRY(file_open(path.text, &own));
    TRY_OR_DONE(compare_part(mirror, &own, parts - 1, &bytes, &same));
    mirror->bytes = (parts - 1) * PART_BYTES + bytes;
    if (same && own.bytes >= mirror->bytes)
        goto done;
    if (same && own.bytes > 0)
        TRY_OR_DONE(compare_part(mirror, &own, (own.bytes - 1) / PART_BYTES, &bytes, &same));
    if (!same) {
        Path aside = run_folder_aside(mirror->folder, METRICS_FILE);
        TRY_OR_DONE(file_copy(&own, 0, aside.text));
        log_info("the bucket has other metrics; set this host's aside as %s", aside.text);
    }
    status = download(mirror, parts, path.text);
done:
    file_close(&own);
    return status;
}

static Status copy_lineage(const char *from, const char *to) {
    Path path = path_join(from, LINEAGE_FILE);
    json_t *lineage;
    if (!path_exists(path.text))
        return OK;
    TRY(json_read(path.text, &lineage));
    return json_save(path_join(to, LINEAGE_FILE).text, lineage);
}

Status mirror_open(Mirror *mirror, const RunFolder *folder) {
    *mirror = (Mirror){.folder = path_is_url(folder->checkpoints.text) ? folder : NULL};
    if (!mirror->folder)
        return OK;
    int64_t parts;
    TRY(copy_lineage(folder->checkpoints.text, folder->path.text));
    TRY(count_parts(mirror, &parts));
    return parts ? restore_metrics(mirror, parts) : OK;
}

static Status upload_aside(const Mirror *mirror, const char *aside) {
    Path url;
    ObjectInfo info = {.exists = true};
    for (int number = 1; info.exists; number++) {
        url = path_format("%s/" SET_ASIDE_FOLDER "/metrics-%d.jsonl",
                          mirror->folder->checkpoints.text, number);
        TRY(object_find(url.text, &info));
    }
    File file;
    TRY(file_open(aside, &file));
    Status status = file_copy(&file, 0, url.text);
    file_close(&file);
    return status;
}

Status mirror_begin(Mirror *mirror, const File *metrics, const char *aside) {
    if (!mirror->folder)
        return OK;
    if (metrics->bytes < mirror->bytes) {
        TRY(upload_aside(mirror, aside));
        for (int64_t part = divide_up(mirror->bytes, PART_BYTES) - 1;
             part >= divide_up(metrics->bytes, PART_BYTES); part--)
            TRY(object_delete(part_url(mirror, part).text));
        mirror->bytes = metrics->bytes;
        TRY(mirror_update(mirror, metrics));
    }
    return copy_lineage(mirror->folder->path.text, mirror->folder->checkpoints.text);
}

Status mirror_update(Mirror *mirror, const File *metrics) {
    if (!mirror->folder)
        return OK;
    Status status = OK;
    char *text = NEW(char, PART_BYTES);
    for (int64_t part = max64(0, mirror->bytes - AMENDED_BYTES) / PART_BYTES;
         part * PART_BYTES < metrics->bytes; part++) {
        int64_t bytes = min64(PART_BYTES, metrics->bytes - part * PART_BYTES);
        TRY_OR_DONE(file_read(metrics, part * PART_BYTES, text, bytes));
        TRY_OR_DONE(object_put(part_url(mirror, part).text, text, bytes));
        mirror->bytes = part * PART_BYTES + bytes;
    }
done:
    free(text);
    return status;
}
