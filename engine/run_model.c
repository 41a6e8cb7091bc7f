/* What --model names, and whether a run that is resumed began with it. */
#include "base/log.h"
#include "engine/run.h"
#include "shard/agreement.h"

typedef struct {
    uint64_t fingerprint; /* for the checkpoints from here on */
    bool differs;
} Verdict;

static const char *saved_name(const Run *run) {
    const char *name = json_string_value(
        json_object_get(json_object_get(run->checkpoint.manifest, "settings"), "model"));
    return name ? name : "";
}

static bool is_same_path(const char *one, const char *other) {
    return strcmp(path_absolute(one).text, path_absolute(other).text) == 0;
}

/* 0 if its weights are not to be had. */
static uint64_t fingerprint_of(const char *name) {
    ModelSource source;
    uint64_t fingerprint = 0;
    if (source_open(name, NULL, &source) != OK || source_open_weights(&source, 1) != OK ||
        source_fingerprint(&source, &fingerprint) != OK)
        fingerprint = 0;
    source_close(&source);
    return fingerprint;
}

/* A model is known by its weights, so it may move. Under the same name it may also be gone, be a
 * run that has trained on, or be this run's own export. */
static Verdict judge(const Run *run) {
    const Options *given = run->given;
    const json_t *manifest = run->checkpoint.manifest;
    const ModelSource *source = &run->source;
    Verdict kept = {0};
    (void)json_need_hex(manifest, "model_fingerprint", &kept.fingerprint); /* it is optional */
    bool same_name = is_same_path(saved_name(run), given->model);
    if (source->kind == SOURCE_CHECKPOINT &&
        (same_name || json_equal(json_object_get(source->checkpoint.manifest, "run_id"),
                                 json_object_get(manifest, "run_id"))))
        return kept;
    bool from_weights = json_is_true(json_object_get(manifest, "from_weights"));
    if (source->kind == SOURCE_FRESH)
        return (Verdict){kept.fingerprint, from_weights && !same_name};

    uint64_t now = fingerprint_of(given->model), before = kept.fingerprint;
    if (same_name &&
        (!now || !before || (given->export_to && is_same_path(given->export_to, given->model))))
        return kept;
    if (!before && from_weights && !(before = fingerprint_of(saved_name(run)))) {
        log_warning("the run began with --model %s, which is gone, so %s is taken to be the same",
                    saved_name(run), given->model);
        return kept;
    }
    return (Verdict){now, now != before || !now};
}

static Status check_origin(Run *run) {
    Verdict verdict = run->job.self->rank == 0 ? judge(run) : (Verdict){0};
    TRY(agree_broadcast(run->job.control, "the model", &verdict, sizeof verdict));
    run->model_fingerprint = verdict.fingerprint;
    if (!verdict.differs)
        return OK;
    const char *name = run->given->model, *folder = run->checkpoint.folder.text;
    Path change = strcmp(saved_name(run), name) == 0
                      ? path_format("--model %s has other weights than the run began with", name)
                      : path_format("--model was %s and is now %s", saved_name(run), name);
    if (!run->given->accept_changes)
        return fail(ERROR_INPUT,
                    "%s is of a run with other settings: %s. To train this model, give another "
                    "--out; to carry on from the checkpoint, put it back or add --accept-changes",
                    folder, change.text);
    log_warning("%s; its weights are not used, because the run carries on from %s", change.text,
                folder);
    return OK;
}

/* A checkpoint wins over --model, so the weights that a run began with need not be kept. */
Status run_open_model(Run *run) {
    const char *name = run->given->model;
    if (strcmp(saved_name(run), name) == 0 && !source_exists(name))
        name = run->checkpoint.folder.text;
    TRY(source_open(name, &run->given->model_set, &run->source));
    if (!run->resumed)
        return OK;
    if (!model_config_same_shape(&run->checkpoint.config, &run->source.config))
        return run_refuse_model(run);
    return check_origin(run);
}
