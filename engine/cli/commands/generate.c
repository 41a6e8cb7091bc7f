/* Continues a prompt. */
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/cli/commands/commands.h"
#include "engine/cli/config/settings.h"
#include "engine/generate/predictor.h"
#include "engine/generate/sampling.h"
#include "engine/generate/text_stream.h"

/* Where the text outgrows the window, its older half is forgotten, so that the cache is filled
 * again only now and then. */
static Status write_text(const Options *options, Predictor *predictor, int64_t window,
                         TextStream *stream) {
    Status status = OK;
    const Ids *ids = &stream->ids;
    float *logits = NEW(float, stream->classes);
    Sampling sampling = {options->temperature, options->top_p};
    if (sampling.temperature == AUTO)
        sampling.temperature = option_origin(options, "top-p") != FROM_DEFAULT;
    int64_t start = max64(0, ids->count - window), fed = start;
    if (start > 0)
        log_warning("the prompt has %lld tokens, of which the model sees the last %lld",
                    (long long)ids->count, (long long)window);
    text_stream_print_prompt(stream);
    for (int64_t added = 0; added < options->max_new_tokens; added++) {
        if (ids->count - start > window)
            fed = start = ids->count - divide_up(window, 2);
        if (!predictor_can_extend(predictor, fed - start, ids->count - start))
            fed = start;
        TRY_OR_DONE(predictor_feed(predictor, ids->items + fed, fed - start, ids->count - fed));
        fed = ids->count;
        TRY_OR_DONE(predictor_logits(predictor, logits, stream->classes));
        int32_t next;
        TRY_OR_DONE(sampling_choose(
            sampling, logits, stream->classes,
            random_uniform(random_key((uint64_t)options->seed, 0), (uint64_t)added), &next));
        if (!text_stream_add(stream, next))
            break;
    }
    text_stream_end(stream);
done:
    free(logits);
    return status;
}

/* A model does badly past the length that it was trained on, where that is known. */
static int64_t window_of(const Options *options, const ModelSource *source) {
    const json_t *manifest = source_checkpoint(source)->manifest;
    int64_t trained =
        max64(json_integer_value(json_object_get(json_object_get(manifest, "settings"), "seq-len")),
              json_integer_value(json_object_get(manifest, "context")));
    return options->seq_len != AUTO ? options->seq_len
           : trained > 0            ? trained
                                    : source->config.max_positions;
}

Status command_generate(const Options *options, int *exit_status) {
    (void)exit_status;
    ChatSettings chat = chat_settings(options);
    if (!options->chat && (options->system || chat.template_name))
        return fail(ERROR_INPUT, "--system and --chat-template need --chat");
    if (!options->chat && chat.variables.count > 0)
        return fail(ERROR_INPUT, "--template-var needs --chat");
    Status status;
    ModelSource source = {0};
    ParamGrouping groups = {0};
    Predictor predictor = {0};
    JobSettings settings = job_settings(options);
    Job job = {.settings = device_settings_at(settings.device, 0, host_cores())};
    job.settings.attention = ATTENTION_PLAIN; /* the length changes with every token */
    job.settings.no_autotune = true;          /* so that a seed gives the same text again */
    PromptSettings prompt = {.prompt = options->prompt,
                             .tokenizer = options->tokenizer,
                             .chat = options->chat,
                             .system = options->system,
                             .chat_settings = chat};
    TextStream stream = {0};

    TRY_OR_DONE(
        source_open_adapted(options->model, options->adapter, &options->model_set, &source));
    if (model_is_encoder(&source.config))
        TRY_OR_DONE(fail(ERROR_INPUT,
                         "%s is a %s model, an encoder, which fills in masked tokens and cannot "
                         "generate text; score it with tessera eval",
                         options->model, source.config.family->name));
    GroupingRules rules = grouping_rules(options, &source.config, NULL);
    TRY_OR_DONE(param_groups_make(&rules, &source.table, &groups));
    TRY_OR_DONE(text_stream_open(&source, &prompt, &stream));
    if (source.kind == SOURCE_FRESH)
        log_warning("%s gives fresh weights, which have learnt nothing", options->model);
    source.seed = (uint64_t)options->seed;
    int64_t window = min64(window_of(options, &source), stream.ids.count + options->max_new_tokens);
    TRY_OR_DONE(model_check_length(&source.config, window));
    TRY_OR_DONE(job_choose_backend(settings.backend, &job.backend, &job.why_cpu));
    TRY_OR_DONE(device_open(job.backend, &job.settings, &job.device));
    TRY_OR_DONE(predictor_open(&predictor, job.device, &source, &groups,
                               (Precision)options->precision, window));
    job_log_precision(&predictor.model);
    job_log_device(&job);
    status = write_text(options, &predictor, window, &stream);
done:
    predictor_close(&predictor);
    job_close(&job);
    param_groups_free(&groups);
    source_close(&source);
    text_stream_close(&stream);
    return status;
}
