/* What --model names, and whether a run that is resumed began with it. */
#include "base/log.h"
#include "engine/run/run.h"
#include "shard/cluster/agreement.h"

typedef struct {
    ModelOrigin origin; /* for the checkpoints from here on */
    bool differs;
} Verdict;

static const char *saved_name(const Run *run) {
    const char *name = json_string_value(
        json_object_get(json_object_get(run->checkpoint.manifest, "settings"), "model"));
    return name ? name : "";
}

/* 0 for what is no checkpoint. */
static uint64_t run_id_of(const Checkpoint *checkpoint) {
    uint64_t id = 0;
    (void)json_need_hex(checkpoint->manifest, "run_id", &id);
    return id;
}

Status run_origin_of(ModelSource *source, ModelOrigin *origin) {
    origin->run_id = run_id_of(&source->checkpoint);
    return source_fingerprint(source, &origin->fingerprint);
}

/* Zeros if its weights are not to be had. */
static ModelOrigin origin_named(const char *name) {
    ModelSource source;
    ModelOrigin origin;
    if (source_open(name, NULL, &source) != OK || source_open_weights(&source, 1) != OK ||
        run_origin_of(&source, &origin) != OK)
        origin = (ModelOrigin){0};
    source_close(&source);
    return origin;
}

/* A model is known by its weights, so it may move. Under the same name it may also be gone, be a
 * run that has trained on, or be this run's own export. */
static Verdict judge(const Run *run) {
    const Options *given = run->given;
    const json_t *manifest = run->checkpoint.manifest;
    Verdict kept = {.origin = progress_origin(manifest)};
    bool same_name = path_is_same(saved_name(run), given->model);
    uint64_t run_id = run_id_of(&run->source.checkpoint);
    if (run_id &&
        (run_id == run_id_of(&run->checkpoint) || (same_name && run_id == kept.origin.run_id)))
        return kept;
    bool from_weights = json_is_true(json_object_get(manifest, "from_weights"));
    if (run->source.kind == SOURCE_FRESH)
        return (Verdict){kept.origin, from_weights && !same_name};

    ModelOrigin now = origin_named(given->model);
    uint64_t before = kept.origin.fingerprint;
    if (same_name && (!now.fingerprint || !before ||
                      (given->export_to && path_is_same(given->export_to, given->model))))
        return kept;
    if (!before && from_weights && !(before = origin_named(saved_name(run)).fingerprint)) {
        log_warning("the run began with --model %s, which is gone, so %s is taken to be the same",
                    saved_name(run), given->model);
        return kept;
    }
    return (Verdict){now, now.fingerprint != before || !before};
}

static Status check_origin(Run *run) {
    Verdict verdict = run->job.self->rank == 0 ? judge(run) : (Verdict){0};
    TRY(agree_broadcast(run->job.control, "the model", &verdict, sizeof verdict));
    run->origin = verdict.origin;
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
