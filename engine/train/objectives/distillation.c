#include "engine/train/objectives/distillation.h"

#include <assert.h>

/* The divergences go to the named sum after the objective's own. */
void *distillation_train(const Objective *objective, const ObjectiveInput *input,
                         const ObjectiveSettings *settings, float scale) {
    const DistillSettings *distill = &settings->distill;
    if (!distill->has_teacher)
        return objective->train(input, settings, scale);
    assert(objective->named_sums < MAX_NAMED_SUMS);
    const CompanionInput *companion = &input->companion;
    Teacher teacher = {.head = &companion->decoder->head,
                       .params = companion->params,
                       .pass = companion->pass,
                       .hidden = companion->hidden,
                       .weight = (float)distill->weight,
                       .temperature = (float)distill->temperature};
    ObjectiveInput taught = *input;
    taught.teacher = &teacher;
    void *d_hidden = objective->train(&taught, settings, scale);
    /* Every tensor rank has every divergence, and counts those of its own tokens. */
    const Pass *pass = input->pass;
    pass->device->backend->loss_sum(
        pass->device, &(LossSum){.tokens = pass->own_count,
                                 .losses = head_divergences(&teacher) + pass->own_first,
                                 .targets = pass_targets(pass) + pass->own_first,
                                 .named = &input->totals->named[objective->named_sums]});
    return d_hidden;
}

int distillation_named_sums(const Objective *objective, const ObjectiveSettings *settings) {
    return objective->named_sums + settings->distill.has_teacher;
}

static void add_term(LossTerms *terms, const char *name, double value) {
    terms->items[terms->count].name = name;
    terms->items[terms->count++].value = value;
}

LossTerms distillation_terms(const Objective *objective, const StepTotals *totals,
                             const ObjectiveSettings *settings) {
    const DistillSettings *distill = &settings->distill;
    LossTerms terms = objective->terms(totals, settings);
    if (!distill->has_teacher)
        return terms;
    const NamedSum *sum = &totals->named[objective->named_sums];
    double divergence = sum->sum / sum->count,
           squared = distill->temperature * distill->temperature;
    terms.items[0].value += distill->weight * (squared * divergence - terms.cross_entropy);
    add_term(&terms, "cross_entropy", terms.cross_entropy);
    add_term(&terms, "teacher_kl", divergence);
    return terms;
}
