#include "kernels/cpu/vector/declarations.h"

void VARIANT(route_scales_forward)(const RouteScales *op) {
    const Route *route = &op->route;
    const int64_t count = route->routing.tokens * route->routing.chosen;
#pragma omp parallel for if (count > PARALLEL_ELEMENTS)
    for (int64_t j = 0; j < count; j++)
        if (route->routing.choices[j] != NOT_ROUTED)
            route->weights[j] *= load_one(route->dtype, op->scales, route->routing.choices[j]);
}

/* One thread's pass over the choices is small beside the rows that they stand for. */
void VARIANT(route_scales_backward)(const RouteScales *op) {
    const Routing *routing = &op->route.routing;
    float sums[ROUTE_MAX_EXPERTS] = {0};
    for (int64_t j = 0; j < routing->tokens * routing->chosen; j++)
        if (routing->choices[j] != NOT_ROUTED)
            sums[routing->choices[j]] += route_scale_gradient(&op->route, j);
    for (int64_t expert = 0; expert < routing->experts; expert++)
        gradient_set((Gradient){op->d_scales, op->gradient_dtype, op->accumulate}, expert,
                     sums[expert]);
}
