#include "engine/run/files/retention.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/sharded/manifest.h"

/* Promises that a later launch has made for a checkpoint. */
#define MILESTONE_KEY "kept_as_milestone"
#define BEST_KEY "kept_as_best"

static int64_t integer_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static bool is_multiple(int64_t step, int64_t period) {
    return period > 0 && step % period == 0;
}

static bool is_own(const Retention *retention, const json_t *manifest, int64_t step) {
    uint64_t id = 0;
    return json_need_hex(manifest, "run_id", &id) == OK && id == retention->run_id &&
           integer_at(manifest, "step") == step;
}

/* Writes down what this launch promises and the manifest does not. */
static bool promise(const char *path, const char *key, bool already, bool now) {
    if (now && !already && manifest_amend(path, json_pack("{s:b}", key, true)) != OK)
        log_warning("%s is kept only while the flags say so: %s", path, error_message());
    return already || now;
}

static KeptCheckpoint describe(const Retention *retention, const char *path,
                               const json_t *manifest) {
    const json_t *flags = json_object_get(manifest, "settings");
    const json_t *scores = json_object_get(manifest, "evaluation");
    KeptCheckpoint kept = {.step = integer_at(manifest, "step"),
                           .loss = json_number_value(json_object_get(scores, "best_loss"))};
    kept.is_milestone = promise(path, MILESTONE_KEY,
                                is_multiple(kept.step, integer_at(flags, "keep-every")) ||
                                    json_present(manifest, MILESTONE_KEY),
                                is_multiple(kept.step, retention->rules.keep_every));
    kept.is_best = integer_at(scores, "best_step") == kept.step &&
                   json_need_hex(scores, "fingerprint", &kept.measure) == OK &&
                   promise(path, BEST_KEY,
                           json_is_true(json_object_get(flags, "keep-best")) ||
                               json_present(manifest, BEST_KEY),
                           retention->rules.keep_best);
    return kept;
}

const KeptCheckpoint *retention_best(const Retention *retention, uint64_t measure) {
    for (int i = 0; i < retention->best_count; i++)
        if (retention->bests[i].measure == measure)
            return &retention->bests[i];
    return NULL;
}

static void note_best(Retention *retention, KeptCheckpoint kept) {
    const KeptCheckpoint *best = retention_best(retention, kept.measure);
    if (!best)
        APPEND(retention->bests, retention->best_count) = kept;
    else if (kept.loss < best->loss)
        retention->bests[best - retention->bests] = kept;
}

Status retention_add(Retention *retention, int64_t step) {
    Path path = catalog_path(retention->folder.text, step);
    json_t *manifest;
    TRY(manifest_read(path.text, &manifest, &(bool){false}));
    if (is_own(retention, manifest, step)) {
        if (retention->count > 0 && retention->known[retention->count - 1].step == step)
            retention->count--;
        KeptCheckpoint kept = describe(retention, path.text, manifest);
        APPEND(retention->known, retention->count) = kept;
        if (kept.is_best)
            note_best(retention, kept);
    }
    json_decref(manifest);
    return OK;
}

Status retention_open(Retention *retention, const char *folder, RetentionRules rules,
                      uint64_t run_id) {
    *retention = (Retention){.folder = path_format("%s", folder), .rules = rules, .run_id = run_id};
    if (rules.keep == 0 && rules.keep_every == 0 && !rules.keep_best)
        return OK;
    Catalog catalog;
    TRY(catalog_list(folder, &catalog));
    /* What cannot be read is left alone, but a bucket that is out of reach may hold the best. */
    bool is_cut_off = false;
    for (int i = catalog.count - 1; i >= 0 && !is_cut_off; i--)
        is_cut_off =
            retention_add(retention, catalog.steps[i]) == ERROR_SYSTEM && path_is_url(folder);
    free(catalog.steps);
    return is_cut_off ? ERROR_SYSTEM : OK;
}

static Status try_to_delete(const Retention *retention, const KeptCheckpoint *kept, bool *waits) {
    *waits = kept->is_best && retention_best(retention, kept->measure)->step == kept->step;
    return *waits ? OK : catalog_delete(retention->folder.text, kept->step, waits);
}

Status retention_prune(Retention *retention) {
    int64_t keep = retention->rules.keep;
    for (; keep > 0 && retention->settled < retention->count - keep; retention->settled++)
        if (!retention->known[retention->settled].is_milestone)
            APPEND(retention->held, retention->held_count) = retention->settled;
    Failure failure = {0};
    int remaining = 0;
    for (int i = 0; i < retention->held_count; i++) {
        bool waits;
        Status status = try_to_delete(retention, &retention->known[retention->held[i]], &waits);
        failure_keep(&failure, status);
        if (waits || status != OK)
            retention->held[remaining++] = retention->held[i];
    }
    retention->held_count = remaining;
    return failure_raise(&failure);
}

void retention_close(Retention *retention) {
    free(retention->known);
    free(retention->held);
    free(retention->bests);
    *retention = (Retention){0};
}
