#include "engine/run/resume/origin.h"

#include "base/log.h"
#include "checkpoint/source_weights.h"
#include "engine/run/resume/differences.h"
#include "shard/cluster/agreement.h"

typedef struct {
    ModelOrigin origin; /* for the checkpoints from here on */
    bool differs;
} Verdict;

static const char *saved_name(const Resume *resume) {
    const char *name = json_string_value(json_object_get(resume_saved_settings(resume), "model"));
    return name ? name : "";
}

/* 0 for what is no checkpoint. */
static uint64_t run_id_of(const Checkpoint *checkpoint) {
    uint64_t id = 0;
    (void)json_need_hex(checkpoint->manifest, "run_id", &id);
    return id;
}

Status origin_of(ModelSource *source, ModelOrigin *origin) {
    origin->run_id = run_id_of(source_checkpoint(source));
    return source_fingerprint(source, &origin->fingerprint);
}

/* Zeros if its weights are not to be had. */
static ModelOrigin origin_named(const char *name, const char *adapter) {
    ModelSource source;
    ModelOrigin origin;
    if (source_open_adapted(name, adapter, NULL, &source) != OK ||
        origin_of(&source, &origin) != OK)
        origin = (ModelOrigin){0};
    source_close(&source);
    return origin;
}

/* A model is known by its weights, so it may move. Under the same name it may also be gone, be a
 * run that has trained on, or be this run's own export. */
static Verdict judge(const ModelRequest *request, const Resume *resume, const ModelSource *source) {
    const json_t *manifest = resume->checkpoint.manifest;
    Verdict kept = {.origin = progress_origin(manifest)};
    bool same_name = path_is_same(saved_name(resume), request->name);
    uint64_t run_id = run_id_of(source_checkpoint(source));
    if (run_id &&
        (run_id == run_id_of(&resume->checkpoint) || (same_name && run_id == kept.origin.run_id)))
        return kept;
    bool from_weights = json_is_true(json_object_get(manifest, "from_weights"));
    if (source->kind == SOURCE_FRESH)
        return (Verdict){kept.origin, from_weights && !same_name};

    if (source->base_folder.text[0] && !source_has_overlay(source))
        return kept; /* it is the base, which its checksum will judge */

    ModelOrigin now = origin_named(request->name, request->adapter);
    const char *top = request->adapter ? request->adapter : request->name;
    uint64_t before = kept.origin.fingerprint;
    if (same_name && (!now.fingerprint || !before ||
                      (request->export_to && path_is_same(request->export_to, top))))
        return kept;
    if (!before && from_weights && !(before = origin_named(saved_name(resume), NULL).fingerprint)) {
        log_warning("the run began with --model %s, which is gone, so %s is taken to be the same",
                    saved_name(resume), request->name);
        return kept;
    }
    return (Verdict){now, now.fingerprint != before || !before};
}

static Status report_other_weights(const ModelRequest *request, const Resume *resume) {
    const char *name = request->name, *folder = resume->checkpoint.folder.text;
    Path change = request->adapter
                      ? path_format("--adapter %s is not what the run began with", request->adapter)
                  : strcmp(saved_name(resume), name) == 0
                      ? path_format("--model %s has other weights than the run began with", name)
                      : path_format("--model was %s and is now %s", saved_name(resume), name);
    if (!request->accept_changes)
        return fail(ERROR_INPUT,
                    "%s is of a run with other settings: %s. To train this model, give another "
                    "--out; to carry on from the checkpoint, put it back or add --accept-changes",
                    folder, change.text);
    log_warning("%s; its weights are not used, because the run carries on from %s", change.text,
                folder);
    return OK;
}

Status origin_follow(const char *name, Resume *resume, ModelSource *source) {
    const ModelConfig *saved = &resume->checkpoint.config;
    if (source_fits_under(&source->config, saved)) {
        source_follow(source, &resume->checkpoint);
        return OK;
    }
    Path differences = {""};
    differences_add_models(&differences, saved, &source->config);
    return fail(ERROR_INPUT, "%s holds another model than --model %s: %s. Give another --out",
                resume->checkpoint.folder.text, name, differences.text);
}

/* A checkpoint's weights win over the model's, so other layers could have no effect. */
static Status check_kept_before(const KeptLayers *kept, const Checkpoint *resumed) {
    const json_t *settings = json_object_get(resumed->manifest, "settings");
    const char *text = json_string_value(json_object_get(settings, "keep-layers"));
    KeptLayers before = {0};
    if (!text || kept_layers_parse(text, &before) != OK ||
        memcmp(kept, &before, sizeof before) == 0)
        return OK;
    return fail(ERROR_INPUT,
                "%s is of a run that began with the layers %s; for others, give another --out",
                resumed->folder.text, text);
}

static Status keep_layers(const char *text, const Checkpoint *resumed, ModelSource *source) {
    KeptLayers kept = {0};
    TRY(kept_layers_parse(text, &kept));
    if (resumed)
        TRY(check_kept_before(&kept, resumed));
    bool is_cut =
        resumed && source->config.layers == kept.count && resumed->config.layers == kept.count;
    return is_cut ? OK : source_keep_layers(source, &kept);
}

Status model_request_open(const ModelRequest *request, const char *name, const char *adapter,
                          const Checkpoint *resumed, ModelSource *source) {
    TRY(source_open_adapted(name, adapter, &request->changes, source));
    if (!request->keep_layers)
        return OK;
    return error_context(keep_layers(request->keep_layers, resumed, source), "--keep-layers %.200s",
                         request->keep_layers);
}

/* A checkpoint wins over --model and --adapter, so neither need be kept, but for a base that the
 * checkpoint names. */
Status origin_open_model(const ModelRequest *request, Resume *resume, Control *control,
                         ModelSource *source, ModelOrigin *origin) {
    const char *name = request->name, *adapter = request->adapter;
    if (strcmp(saved_name(resume), name) == 0 && !source_exists(name)) {
        name = resume->checkpoint.folder.text;
        adapter = NULL;
    }
    if (adapter && resume->checkpoint.config.lora.rank && !source_exists(adapter))
        adapter = resume->checkpoint.folder.text;
    TRY(model_request_open(request, name, adapter, resume->found ? &resume->checkpoint : NULL,
                           source));
    if (!resume->found)
        return OK;
    if (adapter && !resume->checkpoint.config.lora.rank)
        return fail(ERROR_INPUT,
                    "%s is of a run without an adapter; to put one on it, give it as --model, with "
                    "another --out",
                    resume->checkpoint.folder.text);
    TRY(origin_follow(request->name, resume, source));
    Verdict verdict =
        control_membership(control)->rank == 0 ? judge(request, resume, source) : (Verdict){0};
    TRY(agree_broadcast(control, "the model", &verdict, sizeof verdict));
    *origin = verdict.origin;
    return verdict.differs ? report_other_weights(request, resume) : OK;
}
