#include "models/config/kept_layers.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "models/config/config_json.h"
#include "models/config/family.h"

/* −1 where there is none. */
static long long take_number(const char **text) {
    char *end;
    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return -1;
    long long number = strtoll(*text, &end, 10);
    *text = end + strspn(end, " ");
    return number;
}

Status kept_layers_parse(const char *text, KeptLayers *kept) {
    kept->count = 0;
    for (const char *at = text;; at++) {
        long long first = take_number(&at), last = first;
        if (first >= 0 && *at == '-') {
            at++;
            last = take_number(&at);
        }
        if (last < 0 || (*at && *at != ','))
            return fail(ERROR_INPUT, "it takes layers and ranges of them, such as 0,2,5-7");
        if (last < first || (kept->count && first <= kept->layers[kept->count - 1]))
            return fail(ERROR_INPUT, "the layers must be in rising order, each once");
        if (last >= MODEL_MAX_LAYERS)
            return fail(ERROR_INPUT, "no model has a layer %lld", last);
        while (first <= last)
            kept->layers[kept->count++] = (int16_t)first++;
        if (!*at)
            return OK;
    }
}

json_t *kept_layers_to_json(const KeptLayers *kept) {
    char text[8 * MODEL_MAX_LAYERS] = "";
    for (int i = 0, length = 0; i < kept->count; i++)
        length += snprintf(text + length, sizeof text - (size_t)length, "%s%d", i ? "," : "",
                           kept->layers[i]);
    return json_string(text);
}

static bool is_kept(const KeptLayers *kept, int layer) {
    for (int i = 0; i < kept->count; i++)
        if (kept->layers[i] == layer)
            return true;
    return false;
}

static Status check_lender(const KeptLayers *kept, const ModelConfig *whole, int layer) {
    int lender = (int)(whole->layers - whole->kv_borrowers - 1);
    while (whole->layer_types[lender] != whole->layer_types[layer])
        lender--;
    return is_kept(kept, lender)
               ? OK
               : fail(ERROR_INPUT,
                      "layer %d takes its keys and values from layer %d, so that must be kept too",
                      layer, lender);
}

static Status check_choice(const KeptLayers *kept, const ModelConfig *whole) {
    int last = kept->layers[kept->count - 1];
    if (last >= whole->layers)
        return fail(ERROR_INPUT, "the model has no layer %d; its layers are 0 to %lld", last,
                    (long long)whole->layers - 1);
    if (kept->count == whole->layers)
        return fail(ERROR_INPUT, "it has no effect, because those are all of the model's layers");
    if (whole->family->layers.ends_full && whole->layer_types[last] != LAYER_FULL)
        return fail(ERROR_INPUT,
                    "the last layer of a %s model must have full attention, and layer %d slides",
                    whole->family->name, last);
    for (int i = 0; i < kept->count; i++)
        if (model_borrows_kv(whole, kept->layers[i]))
            TRY(check_lender(kept, whole, kept->layers[i]));
    return OK;
}

/* A family says which layers are dense either by how many come first, or by a step and a list. */
static void cut_experts(const KeptLayers *kept, const ModelConfig *whole, ModelConfig *cut) {
    memset(cut->dense_layers, 0, sizeof cut->dense_layers);
    cut->sparse_step = whole->sparse_step > 0;
    cut->first_sparse_layer = 0;
    for (int i = 0; i < kept->count; i++) {
        if (kept->layers[i] < whole->first_sparse_layer)
            cut->first_sparse_layer++;
        else if (whole->experts.count && !model_has_experts(whole, kept->layers[i]))
            cut->dense_layers[i / 8] |= (uint8_t)(1 << i % 8);
    }
}

Status kept_layers_cut(const KeptLayers *kept, const ModelConfig *whole, ModelConfig *cut) {
    TRY(check_choice(kept, whole));
    *cut = *whole;
    cut->layers = kept->count;
    cut->kv_borrowers = 0;
    memset(cut->layer_types, 0, sizeof cut->layer_types);
    memset(cut->unrotated, 0, sizeof cut->unrotated);
    for (int i = 0; i < kept->count; i++) {
        cut->layer_types[i] = whole->layer_types[kept->layers[i]];
        cut->unrotated[i] = whole->unrotated[kept->layers[i]];
        cut->kv_borrowers += model_borrows_kv(whole, kept->layers[i]);
    }
    cut_experts(kept, whole, cut);

    /* It becomes what its config.json will give, as a checkpoint's does. */
    json_t *json = model_config_to_json(cut);
    Status status = model_config_from_json(json, cut);
    json_decref(json);
    return status;
}

Path kept_layers_whole_name(const KeptLayers *kept, const ModelConfig *config, const char *name) {
    const FamilyNames *names = config->family->names;
    Path blocks = path_format("%s%s.", names->prefix, names->blocks);
    if (!kept->count || !starts_with(name, blocks.text))
        return path_format("%s", name);
    char *rest;
    long layer = strtol(name + strlen(blocks.text), &rest, 10);
    return path_format("%s%d%s", blocks.text, kept->layers[layer], rest);
}
