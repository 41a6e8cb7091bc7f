/* model_driver [+KEY=VALUE...] MODEL...
 *
 * Opens each model as --model and --model-set would, and reads all its weights if it has any.
 * Prints a line of JSON for each: its "error", or its "config" and the "shapes" in its files. */
#include <stdlib.h>

#include "checkpoint/hf/hf_layout.h"
#include "checkpoint/source_weights.h"
#include "models/config/config_json.h"

enum { CHUNK = 1000 };

static Status read_weights(ModelSource *source) {
    TRY(source_open_weights(source, ONE_READER));
    float values[CHUNK];
    for (int i = 0; source->kind != SOURCE_FRESH && i < source->table.count; i++) {
        const Tensor *tensor = &source->table.tensors[i];
        int64_t size = tensor->rows * tensor->columns;
        for (int64_t first = 0; first < size; first += CHUNK)
            TRY(source_read(source, 0, i, MASTER_SLOT,
                            &(Region){tensor_box(tensor), first, min64(CHUNK, size - first)},
                            values));
    }
    return OK;
}

static json_t *describe(const ModelSource *source) {
    json_t *shapes = json_object();
    for (int i = 0; i < source->table.count; i++) {
        FileShape shape = hf_shape(&source->table.tensors[i], HF_WHOLE);
        json_t *sizes = json_array();
        for (int axis = 0; axis < shape.count; axis++)
            json_array_append_new(sizes, json_integer(shape.sizes[axis]));
        json_object_set_new(shapes, hf_name(&source->table.tensors[i]).text, sizes);
    }
    return json_pack("{s:o, s:o, s:I}", "config", model_config_to_json(&source->config), "shapes",
                     shapes, "parameters", (json_int_t)tensor_table_parameters(&source->table));
}

int main(int count, char **arguments) {
    Names changes = {0};
    for (int i = 1; i < count; i++) {
        if (arguments[i][0] == '+') {
            names_add(&changes, arguments[i] + 1);
            continue;
        }
        ModelSource source;
        Status status = source_open(arguments[i], &changes, &source);
        if (status == OK)
            status = read_weights(&source);
        json_t *result = status == OK ? describe(&source)
                                      : json_pack("{s:o, s:i}", "error", json_text(error_message()),
                                                  "status", error_exit_status(status));
        json_dumpf(result, stdout, JSON_COMPACT);
        putchar('\n');
        json_decref(result);
        source_close(&source);
    }
    names_free(&changes);
    return 0;
}
