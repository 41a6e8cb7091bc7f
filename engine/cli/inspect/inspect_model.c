/* A model's configuration and tensors. */
#include "base/log.h"
#include "checkpoint/source_weights.h"
#include "engine/cli/inspect/inspect.h"
#include "models/config/config_json.h"

static void print_text(const json_t *report) {
    printf("%s parameters in %lld tensors, %s\n",
           figure_count((double)report_number(report, "parameters")).text,
           report_number(report, "tensors"),
           json_is_true(json_object_get(report, "has_weights")) ? "all present"
                                                                : "with fresh weights");
    report_print_json(json_incref(json_object_get(report, "config")));
}

Status inspect_model(const Options *options, const char *path) {
    ModelSource source;
    Status status;
    TRY_OR_DONE(source_open(path, NULL, &source));
    TRY_OR_DONE(source_open_weights(&source, ONE_READER));
    report_print(options,
                 json_pack("{s:I, s:i, s:b, s:o}", "parameters",
                           (json_int_t)tensor_table_parameters(&source.table), "tensors",
                           source.table.count, "has_weights", source.kind != SOURCE_FRESH, "config",
                           model_config_to_json(&source.config)),
                 print_text);
done:
    source_close(&source);
    return status;
}
