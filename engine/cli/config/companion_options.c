#include "engine/cli/config/companion_options.h"

#include "engine/cli/config/settings.h"

static const double DISTILL_WEIGHT = 0.5, DISTILL_TEMPERATURE = 1;

/* A run that gives up its teacher does not keep these from its checkpoint. */
static Status resolve_without_teacher(const Options *given, Options *options) {
    if (given->distill_weight != AUTO || given->distill_temperature != AUTO)
        return fail(ERROR_INPUT, "--distill-%s has no effect without --teacher",
                    given->distill_weight != AUTO ? "weight" : "temperature");
    options->distill_weight = options->distill_temperature = AUTO;
    return OK;
}

Status companion_options_resolve(const Options *given, Options *options) {
    if (!options->teacher)
        return resolve_without_teacher(given, options);
    if (objective_kind(options) == OBJECTIVE_PREFERENCE)
        return fail(ERROR_INPUT, "--teacher cannot be used with --objective preference, which "
                                 "compares answers and has no targets to teach");
    if (options->distill_weight == AUTO)
        options->distill_weight = DISTILL_WEIGHT;
    if (options->distill_temperature == AUTO)
        options->distill_temperature = DISTILL_TEMPERATURE;
    return OK;
}

CompanionRequest companion_request(const Options *options) {
    CompanionRequest request = {.start = model_request(options), .seed = (uint64_t)options->seed};
    if (options->teacher) {
        request.role = "teacher";
        request.name = options->teacher;
    }
    if (objective_kind(options) == OBJECTIVE_PREFERENCE) {
        request.role = "reference";
        request.name = options->reference;
        request.evaluates = true;
    }
    return request;
}
