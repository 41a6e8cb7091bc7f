#include "models/layers/experts/router.h"

static bool balances(const Router *router) {
    return router->spec.balance_coefficient > 0;
}

void router_need_bytes(const Router *router, const PassSize *size, int64_t own,
                       int64_t bytes[SAVED_COUNT]) {
    const ExpertSpec *spec = &router->spec;
    int64_t number = sizeof(float), index = sizeof(int32_t);
    saved_need(bytes, SAVED_ROUTE_SCORES, own * spec->count * number);
    saved_need(bytes, SAVED_ROUTE_WEIGHTS, own * spec->chosen * number);
    saved_need(bytes, SAVED_ROUTE_CHOICES, own * spec->chosen * index);
    saved_need(bytes, SAVED_ROUTE_PLACES, own * spec->chosen * index);
    saved_need(bytes, SAVED_ROUTE_COUNTS, pass_size_sequences(size) * spec->count * number);
}

static Route route_of(const Router *router, const Params *params, const Pass *pass,
                      const BlockBuffers *saved) {
    const MicroBatch *batch = &pass->batch;
    PassSize size = pass_size(pass);
    bool has_term = balances(router) && batch->routers.totals;
    return (Route){.dtype = pass->dtype,
                   .routing = {.tokens = pass->own_count,
                               .experts = router->spec.count,
                               .chosen = router->spec.chosen,
                               .first = pass_first_own_token(pass),
                               .sequences = pass_size_sequences(&size),
                               .seq_len = batch->seq_len,
                               .lengths = batch->lengths,
                               .bounds = batch->examples.bounds,
                               .scores = saved->buffers[SAVED_ROUTE_SCORES],
                               .choices = saved->buffers[SAVED_ROUTE_CHOICES],
                               .counts = has_term ? saved->buffers[SAVED_ROUTE_COUNTS] : NULL},
                   .rule = router->spec.route,
                   .bias = params_weight(params, router->bias),
                   .selection_bias = params_weight(params, router->selection_bias),
                   .weights = saved->buffers[SAVED_ROUTE_WEIGHTS],
                   .d_weights = pass->scratch->experts.d_weights,
                   .d_balance = batch->routers.balance_scale,
                   .loss_scale = batch->loss_scale,
                   .d_logits = pass->scratch->experts.d_logits};
}

static void weigh(const Router *router, const Params *params, const Pass *pass, const void *x,
                  const Route *route) {
    Pass own = pass_own_tokens(pass);
    linear_forward(&router->logits, params, &own, own.tokens, x, route->routing.scores);
    pass->device->backend->route_forward(pass->device, route);
    if (router->scales != NO_TENSOR)
        pass->device->backend->route_scales_forward(
            pass->device,
            &(RouteScales){.route = *route, .scales = params_weight(params, router->scales)});
}

static int64_t counts_a_layer(const Router *router, const Pass *pass) {
    return mesh_group_size(pass_mesh(pass), GROUP_EXPERT) * router->spec.count;
}

int32_t *router_counts(const Router *router, const Pass *pass) {
    return pass->expert_rows + router->layer * counts_a_layer(router, pass);
}

static void sort(const Router *router, const Pass *pass, const BlockBuffers *saved) {
    Device *device = pass->device;
    const ExpertScratch *scratch = &pass->scratch->experts;
    device->backend->sort_choices(device,
                                  &(SortChoices){.count = pass->own_count * router->spec.chosen,
                                                 .experts = router->spec.count,
                                                 .choices = saved->buffers[SAVED_ROUTE_CHOICES],
                                                 .places = saved->buffers[SAVED_ROUTE_PLACES],
                                                 .sizes = scratch->sizes});
    if (pass_mesh(pass)->groups[GROUP_EXPERT]) {
        expert_parallel_share_counts(&scratch->rounds.parallel, scratch->sizes,
                                     router_counts(router, pass), scratch->counted);
        return;
    }
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_HOST, router_counts(router, pass), scratch->sizes,
                                  router->spec.count * (int64_t)sizeof(int32_t)});
    device->backend->record(device, STREAM_COMPUTE, scratch->counted);
}

static void sum_counts(const Pass *pass, Group group, const Routing *routing) {
    Collective *sharers = pass_mesh(pass)->groups[group];
    if (sharers)
        collective_all_reduce(sharers, DTYPE_F32, routing->sequences * routing->experts,
                              routing->counts);
}

/* The balance term is linear in the scores, so the ranks that share a sequence need only sum its
 * counts. */
static void account(const Router *router, const Pass *pass, const Routing *routing) {
    Device *device = pass->device;
    BalanceTerms balance = {.routing = *routing,
                            .score_sums = pass->scratch->experts.score_sums,
                            .sizes = pass->scratch->experts.sizes,
                            .totals = pass->batch.routers.totals +
                                      router->layer * (1 + routing->experts)};
    if (routing->counts) {
        device->backend->balance_tally(device, &balance);
        sum_counts(pass, GROUP_TENSOR, routing);
        sum_counts(pass, GROUP_CONTEXT, routing);
    }
    device->backend->balance_add(device, &balance);
}

void router_forward(const Router *router, const Params *params, const Pass *pass, const void *x,
                    const BlockBuffers *saved) {
    Route route = route_of(router, params, pass, saved);
    weigh(router, params, pass, x, &route);
    sort(router, pass, saved);
    if (pass->batch.routers.totals)
        account(router, pass, &route.routing);
}

void router_await_groups(const Router *router, const Pass *pass) {
    if (device_wait_event(pass->device, pass->scratch->experts.counted) != OK)
        memset(router_counts(router, pass), 0,
               (size_t)counts_a_layer(router, pass) * sizeof(int32_t));
}

RowGroups router_groups(const Router *router, const Pass *pass) {
    return (RowGroups){router->spec.count, router_counts(router, pass)};
}

void router_recompute(const Router *router, const Params *params, const Pass *pass, const void *x,
                      const BlockBuffers *saved) {
    Route route = route_of(router, params, pass, saved);
    route.has_chosen = true;
    weigh(router, params, pass, x, &route);
}

void router_backward(const Router *router, const Params *params, const Pass *pass, const void *x,
                     const BlockBuffers *saved, void *d_x) {
    Pass own = pass_own_tokens(pass);
    Route route = route_of(router, params, pass, saved);
    pass->device->backend->route_backward(pass->device, &route);
    Gradient d_scales = params_gradient(params, router->scales);
    if (d_scales.data)
        pass->device->backend->route_scales_backward(
            pass->device, &(RouteScales){.route = route,
                                         .gradient_dtype = d_scales.dtype,
                                         .d_scales = d_scales.data,
                                         .accumulate = d_scales.accumulate});
    added_rows_gradient(
        router->bias, params, pass,
        (SumRows){
            .tokens = own.tokens, .width = router->spec.count, .period = 1, .x = route.d_logits});
    linear_backward(&router->logits, params, &own, own.tokens, x, route.d_logits, d_x);
}
