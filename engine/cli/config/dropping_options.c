#include "engine/cli/config/dropping_options.h"

#include "engine/train/objectives/kinds.h"

enum { FEWEST_LAYERS = 3 };

/* Where the flags are new to a run that is resumed. */
static Status check_not_over(const Options *options, const Checkpoint *resumed) {
    const json_t *saved = json_object_get(resumed->manifest, "settings");
    if (resumed->step < options->drop_tokens_steps ||
        json_integer_value(json_object_get(saved, "drop-tokens-from")))
        return OK;
    return fail(
        ERROR_INPUT,
        "--drop-tokens-steps %lld has no effect, because it counts from the run's start, and "
        "%s is already at step %lld",
        (long long)options->drop_tokens_steps, resumed->folder.text, (long long)resumed->step);
}

Status dropping_options_check(const Options *options, const ModelSource *source) {
    const ModelConfig *model = &source->config;
    long long from = options->drop_tokens_from;
    if (!from && !options->drop_tokens_steps)
        return OK;
    if (!from)
        return fail(ERROR_INPUT, "--drop-tokens-steps needs --drop-tokens-from");
    if (!options->drop_tokens_steps)
        return fail(ERROR_INPUT, "--drop-tokens-from needs --drop-tokens-steps, over which the "
                                 "tokens that are kept grow to all of them");
    if (from >= options->seq_len)
        return fail(ERROR_INPUT,
                    "--drop-tokens-from %lld has no effect, because --seq-len is %lld; it is how "
                    "many tokens are kept",
                    from, (long long)options->seq_len);
    if (options->objective == OBJECTIVE_PREFERENCE)
        return fail(ERROR_INPUT, "--drop-tokens-from cannot be used with --objective preference, "
                                 "which compares whole answers with a reference that drops none");
    if (model->layers < FEWEST_LAYERS)
        return fail(
            ERROR_INPUT,
            "--drop-tokens-from has no effect on a model of %lld layer%s, because the first "
            "and the last see every token",
            (long long)model->layers, model->layers == 1 ? "" : "s");
    if (model->kv_borrowers || model->layer_input_size)
        return fail(
            ERROR_INPUT,
            "--drop-tokens-from cannot be used with layers that share keys and values or "
            "have inputs of their own, as this model's do, because each keeps other tokens");
    return source->resumed ? check_not_over(options, source->resumed) : OK;
}
