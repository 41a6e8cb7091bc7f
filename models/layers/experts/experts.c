#include "models/layers/experts/experts.h"

#include "models/layers/experts/expert_rounds.h"

/* Whether other ranks have some of them. */
static bool are_divided(const Experts *experts) {
    return experts->mlp.down.experts < experts->router.spec.count;
}

void experts_need_bytes(const Experts *experts, const PassSize *size, int64_t own,
                        int64_t bytes[SAVED_COUNT]) {
    const ExpertMlp *mlp = &experts->mlp;
    int64_t column = own * experts->router.spec.chosen * dtype_size(size->dtype);
    router_need_bytes(&experts->router, size, own, bytes);
    if (are_divided(experts)) {
        expert_rounds_need_bytes(mlp, size->dtype, own * experts->router.spec.chosen, bytes);
    } else {
        saved_need(bytes, SAVED_EXPERT_GATE_UP, mlp->gate_up.out * column);
        saved_need(bytes, SAVED_EXPERT_GATED, mlp->down.in * column);
    }
    saved_need(bytes, SAVED_EXPERT_OUTPUT, mlp->down.out * column);
    if (experts->has_shared)
        shared_expert_need_bytes(&experts->shared, size->dtype, own, bytes);
}

void experts_need_scratch(const Experts *experts, const Params *params, LinearNeeds *needs) {
    linear_need(&experts->router.logits, params, needs);
    expert_mlp_need(&experts->mlp, params, experts->router.spec.chosen, needs);
    if (experts->has_shared)
        shared_expert_need_scratch(&experts->shared, params, needs);
}

ExpertScratch experts_lay_out_scratch(const ModelConfig *config, const Mesh *mesh,
                                      const PassSize *size, int64_t own, bool backward,
                                      Arena *arena) {
    const ExpertSpec *spec = &config->experts;
    ExpertScratch scratch = {.sizes =
                                 activations_take(arena, spec->count * (int64_t)sizeof(int32_t)),
                             .counted = arena_event(arena, false)};
    if (mesh_group_size(mesh, GROUP_EXPERT) > 1)
        expert_rounds_lay_out(&scratch.rounds, config, mesh, size->dtype, own * spec->chosen,
                              backward, arena);
    if (!backward)
        return scratch;
    int64_t number = sizeof(float), element = dtype_size(size->dtype);
    scratch.score_sums = activations_take(arena, pass_size_sequences(size) * spec->count * number);
    scratch.rows = activations_take(arena, own * spec->chosen * config->hidden * element);
    scratch.d_weights = activations_take(arena, own * spec->chosen * number);
    scratch.d_logits = activations_take(arena, own * spec->count * element);
    return scratch;
}

static void dispatch(const Experts *experts, const Pass *pass, const void *x,
                     const BlockBuffers *saved, void *sorted) {
    pass->device->backend->dispatch(pass->device,
                                    &(Dispatch){.dtype = pass->dtype,
                                                .tokens = pass->own_count,
                                                .chosen = experts->router.spec.chosen,
                                                .width = pass->hidden,
                                                .places = saved->buffers[SAVED_ROUTE_PLACES],
                                                .in = x,
                                                .sorted = sorted});
}

/* The plain sum of each token's rows in SAVED_EXPERT_OUTPUT. */
static Combine sum_of_rows(const Experts *experts, const Pass *pass, const BlockBuffers *saved) {
    return (Combine){.dtype = pass->dtype,
                     .tokens = pass->own_count,
                     .chosen = experts->router.spec.chosen,
                     .width = pass->hidden,
                     .places = saved->buffers[SAVED_ROUTE_PLACES],
                     .sorted = saved->buffers[SAVED_EXPERT_OUTPUT]};
}

static Combine mixture_of(const Experts *experts, const Pass *pass, const BlockBuffers *saved) {
    Combine mixture = sum_of_rows(experts, pass, saved);
    mixture.weights = saved->buffers[SAVED_ROUTE_WEIGHTS];
    mixture.shared = experts->has_shared ? saved->buffers[SAVED_SHARED_OUTPUT] : NULL;
    mixture.gate = experts->shared.gated ? saved->buffers[SAVED_SHARED_GATE] : NULL;
    return mixture;
}

static ExpertRows rows_of(const Experts *experts, const Pass *pass) {
    return (ExpertRows){.groups = router_groups(&experts->router, pass)};
}

static ExpertBuffers buffers_of(const BlockBuffers *saved, void *sorted) {
    return (ExpertBuffers){sorted, saved->buffers[SAVED_EXPERT_GATE_UP],
                           saved->buffers[SAVED_EXPERT_GATED], saved->buffers[SAVED_EXPERT_OUTPUT]};
}

static ExpertRounds rounds_of(const Experts *experts, const Params *params, const Pass *pass,
                              const BlockBuffers *saved) {
    return (ExpertRounds){&experts->mlp, params, pass, router_counts(&experts->router, pass),
                          saved};
}

/* Replaces the sorted inputs in SAVED_EXPERT_OUTPUT with the experts' outputs. */
static void run_experts(const Experts *experts, const Params *params, const Pass *pass,
                        const BlockBuffers *saved) {
    if (are_divided(experts)) {
        ExpertRounds rounds = rounds_of(experts, params, pass, saved);
        expert_rounds_forward(&rounds);
        return;
    }
    ExpertBuffers buffers = buffers_of(saved, saved->buffers[SAVED_EXPERT_OUTPUT]);
    expert_mlp_forward(&experts->mlp, params, pass, rows_of(experts, pass), &buffers);
}

/* Replaces the outputs' gradients there with the inputs'. The sorted inputs are as large as the
 * outputs, and are copied again from x rather than kept. */
static void run_experts_backward(const Experts *experts, const Params *params, const Pass *pass,
                                 const void *x, const BlockBuffers *saved) {
    void *inputs = pass->scratch->experts.rows;
    if (are_divided(experts)) {
        ExpertRounds rounds = rounds_of(experts, params, pass, saved);
        if (expert_rounds_overflow(&rounds))
            dispatch(experts, pass, x, saved, inputs);
        expert_rounds_backward(&rounds, inputs);
        return;
    }
    dispatch(experts, pass, x, saved, inputs);
    ExpertBuffers buffers = buffers_of(saved, inputs);
    expert_mlp_backward(&experts->mlp, params, pass, rows_of(experts, pass), &buffers,
                        saved->lacks_gated);
}

/* NULL where the router takes the experts' input. */
static void *own_router_input(const Experts *experts, const BlockBuffers *saved) {
    return experts->router.spec.beside_mlp ? saved->buffers[SAVED_ROUTER_INPUT] : NULL;
}

void experts_forward(const Experts *experts, const Params *params, const Pass *pass, void *x,
                     const BlockBuffers *saved, bool again) {
    const void *routed = own_router_input(experts, saved);
    (again ? router_recompute : router_forward)(&experts->router, params, pass, routed ? routed : x,
                                                saved);
    if (experts->has_shared)
        shared_expert_forward(&experts->shared, params, pass, x, saved);
    dispatch(experts, pass, x, saved, saved->buffers[SAVED_EXPERT_OUTPUT]);
    if (!again)
        router_await_groups(&experts->router, pass);
    run_experts(experts, params, pass, saved);
}

const void *experts_combine(const Experts *experts, const Pass *pass, const BlockBuffers *saved) {
    Combine mixture = mixture_of(experts, pass, saved);
    mixture.out = pass_own_rows(pass, pass->scratch->exchange);
    pass->device->backend->combine_forward(pass->device, &mixture);
    return mixture.out;
}

void experts_backward(const Experts *experts, const Params *params, const Pass *pass, const void *x,
                      const void *d_branch, const BlockBuffers *saved, void *d_x) {
    Combine mixture = mixture_of(experts, pass, saved);
    mixture.d_out = d_branch;
    mixture.d_weights = pass->scratch->experts.d_weights;
    pass->device->backend->combine_backward(pass->device, &mixture);

    run_experts_backward(experts, params, pass, x, saved);
    void *routed = own_router_input(experts, saved);
    router_backward(&experts->router, params, pass, routed ? routed : x, saved,
                    routed ? routed : d_x);
    if (experts->has_shared)
        shared_expert_backward(&experts->shared, params, pass, x, saved, d_x);

    Combine sum = sum_of_rows(experts, pass, saved);
    sum.shared = routed ? NULL : d_x;
    sum.out = d_x;
    pass->device->backend->combine_forward(pass->device, &sum);
}
