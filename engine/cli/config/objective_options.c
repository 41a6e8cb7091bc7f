#include "engine/cli/config/objective_options.h"

#include "engine/cli/config/settings.h"

static const double PREFERENCE_BETA = 0.1;

static Status refuse(const Options *options, const char *flag, const char *reason) {
    return fail(ERROR_INPUT, "%s cannot be used with --objective %s, %s", flag,
                option_choice("objective", options->objective).text, reason);
}

static Status check_examples(const Options *options) {
    if (!options->packing)
        return refuse(options, "--packing off", "where a sample is always one example");
    if (options->document_mask == false)
        return refuse(options, "--document-mask off", "which keeps its examples apart");
    if (options->seq_len_ramp_steps > 0)
        return refuse(options, "--seq-len-ramp-steps", "whose examples have lengths of their own");
    const char *in_tokens = options->tokens != AUTO              ? "--tokens"
                            : options->warmup[IN_TOKENS] != AUTO ? "--warmup-tokens"
                            : options->decay[IN_TOKENS] != AUTO  ? "--decay-tokens"
                            : options->batch_ramp[IN_TOKENS] > 0 ? "--batch-ramp-tokens"
                                                                 : NULL;
    if (in_tokens)
        return refuse(
            options, in_tokens,
            "whose steps have tokens that are not known in advance; count in samples instead");
    return OK;
}

/* A run that gives up preferences does not keep these from its checkpoint. */
static Status resolve_without_preferences(const Options *given, Options *options) {
    const char *flag = given->preference_loss != AUTO   ? "preference-loss"
                       : given->preference_beta != AUTO ? "preference-beta"
                       : given->reference               ? "reference"
                                                        : NULL;
    options->preference_loss = AUTO;
    options->preference_beta = AUTO;
    return flag ? fail(ERROR_INPUT,
                       "--%s has no effect, because the objective is not preference, which takes "
                       "data with chosen and rejected answers",
                       flag)
                : OK;
}

static Status resolve_preferences(Options *options) {
    if (options->z_loss > 0)
        return refuse(options, "--z-loss", "whose loss is not a mean over tokens");
    if (options->lora_dropout > 0 && option_origin(options, "lora-dropout") != FROM_DEFAULT)
        return refuse(options, "--lora-dropout", "which trains with dropout off");
    if (options->preference_loss == AUTO)
        options->preference_loss = PREFERENCE_SIGMOID;
    if (options->preference_beta == AUTO)
        options->preference_beta = PREFERENCE_BETA;
    return OK;
}

Status objective_options_resolve(int64_t kind, const Options *given, Options *options) {
    if (options->mask_rate != AUTO && kind != OBJECTIVE_MASKED_LM)
        return fail(ERROR_INPUT,
                    "--mask-rate has no effect, because the objective is not masked-lm");
    options->objective = kind == OBJECTIVE_NEXT_TOKEN ? AUTO : kind;
    TRY(kind == OBJECTIVE_PREFERENCE ? resolve_preferences(options)
                                     : resolve_without_preferences(given, options));
    return objective_documents(objective_kind(options)) ? check_examples(options) : OK;
}
