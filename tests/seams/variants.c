/* tessera-seams is the program with a second case behind one of the engine's seams, which
 * TESSERA_TEST_VARIANT names. The linker puts it between the configuration and the plan. */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/cli/config/resolve_config.h"

/* The vectors of every second unit go to another group, which so has units with no tensor, and
 * blocks of unequal sizes. */
static void split_groups(TrainerConfig *config) {
    ParamGrouping *groups = &config->param_groups;
    groups->count = 2;
    groups->optimizers[1] = groups->optimizers[0];
    for (int i = 0; i < config->table->count; i++) {
        const Tensor *tensor = &config->table->tensors[i];
        groups->group_of[i] = !tensor->is_matrix && tensor->unit % 2 == 1;
    }
}

static void sum_gradients(const OptimizerInput *input) {
    Device *device = input->state->device;
    device->backend->accumulate(device, STREAM_COMPUTE,
                                &(Accumulate){.dtype = DTYPE_F32,
                                              .count = input->piece.region.count,
                                              .x = input->gradient,
                                              .sum = input->slots[1]});
}

typedef struct {
    const State *state;
    float *copy;
} Doubling;

static int64_t gradient_bytes(const State *state) {
    return state->layout->size * (int64_t)sizeof(float);
}

static void *lay_out_doubling(const OptimizerStates *states, Arena *arena) {
    Doubling *doubling = NEW(Doubling, 1);
    doubling->state = states->items[0];
    doubling->copy =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, gradient_bytes(doubling->state));
    return doubling;
}

static void double_gradients(void *workspace) {
    const Doubling *doubling = workspace;
    const State *state = doubling->state;
    const Backend *backend = state->device->backend;
    backend->copy(state->device, STREAM_COMPUTE,
                  &(Copy){COPY_ON_DEVICE, doubling->copy, state->gradients, gradient_bytes(state)});
    backend->accumulate(state->device, STREAM_COMPUTE,
                        &(Accumulate){.dtype = DTYPE_F32,
                                      .count = state->layout->size,
                                      .x = doubling->copy,
                                      .sum = state->gradients});
}

/* It changes no weight. Its one slot gains each gradient, and then twice that. */
static void take_another_optimizer(TrainerConfig *config) {
    static const Optimizer summing = {.name = "summing",
                                      .slots = {"gradient_sum"},
                                      .prepares = {EVERY_SLOT, EVERY_SLOT},
                                      .updates = {EVERY_SLOT, EVERY_SLOT},
                                      .lay_out = lay_out_doubling,
                                      .free = free,
                                      .prepare = sum_gradients,
                                      .combine = double_gradients,
                                      .update = sum_gradients};
    config->param_groups.optimizers[0] = &summing;
}

/* Each token weighs 1 + its target's id modulo 3. The CPU's device memory is the host's. */
static void *train_with_weights(const ObjectiveInput *input, const ObjectiveSettings *settings,
                                float scale) {
    static float weights[1024];
    const Pass *pass = input->pass;
    const int32_t *ids = pass_targets(pass);
    if (pass->tokens > COUNT_OF(weights) || device_wait_stream(pass->device, STREAM_COMPUTE) != OK)
        abort();
    for (int64_t i = 0; i < pass->tokens; i++)
        weights[i] = (float)(1 + ids[i] % 3);
    Targets targets = {ids, scale, (float)settings->z_loss, weights, .pick = input->pick};
    TokenScores scores;
    void *d_hidden = head_forward_backward(&input->decoder->head, input->params, pass,
                                           input->hidden, &targets, &scores);
    pass->device->backend->loss_sum(pass->device,
                                    &(LossSum){pass->own_count, scores.nll + pass->own_first,
                                               ids + pass->own_first, input->totals, NULL, NULL});
    return d_hidden;
}

static LossTerms terms_with_count(const StepTotals *totals, const ObjectiveSettings *settings) {
    (void)settings;
    return (LossTerms){
        .items = {{"loss", totals->loss / totals->targets}, {"targets", totals->targets}},
        .count = 2};
}

static void take_another_objective(TrainerConfig *config) {
    static Objective weighted;
    weighted = *config->objective;
    weighted.train = train_with_weights;
    weighted.terms = terms_with_count;
    config->objective = &weighted;
}

static const struct {
    const char *name;
    void (*apply)(TrainerConfig *config);
} variants[] = {{"groups", split_groups},
                {"optimizer", take_another_optimizer},
                {"objective", take_another_objective}};

__typeof__(resolve_config) __real_resolve_config, __wrap_resolve_config;

Status __wrap_resolve_config(const Options *given, const Cluster *cluster, Start *start,
                             RunConfig *config, Progress *progress, bool *anew) {
    TRY(__real_resolve_config(given, cluster, start, config, progress, anew));
    const char *name = getenv("TESSERA_TEST_VARIANT");
    for (int i = 0; name && i < COUNT_OF(variants); i++)
        if (strcmp(name, variants[i].name) == 0) {
            variants[i].apply(&config->trainer);
            return OK;
        }
    return fail(ERROR_INPUT, "TESSERA_TEST_VARIANT names no variant");
}
