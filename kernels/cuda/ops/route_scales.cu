/* A factor for each expert's weights. Forward an item is a choice; backward a block takes an
 * expert. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
static __global__ void route_scales_forward(RouteScales op) {
    const Routing &routing = op.route.routing;
    FOR_EACH_ITEM(j, routing.tokens * routing.chosen) {
        if (routing.choices[j] != NOT_ROUTED)
            op.route.weights[j] *= to_float(((const T *)op.scales)[routing.choices[j]]);
    }
}

extern "C" void launch_route_scales_forward(cudaStream_t stream, const RouteScales *op) {
    const Routing &routing = op->route.routing;
    auto kernel = FOR_DTYPE(op->route.dtype, route_scales_forward);
    LAUNCH_FLAT(kernel, routing.tokens * routing.chosen, stream, *op);
}

template <typename G>
static __global__ void __launch_bounds__(MAX_BLOCK, 1) route_scales_backward(RouteScales op) {
    const Routing &routing = op.route.routing;
    G *d_scale = (G *)op.d_scales + blockIdx.x;
    float sum = 0;
    for (int64_t j = threadIdx.x; j < routing.tokens * routing.chosen; j += blockDim.x)
        if (routing.choices[j] == (int32_t)blockIdx.x)
            sum += route_scale_gradient(&op.route, j);
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        set_rounded(d_scale, sum + (op.accumulate ? to_float(*d_scale) : 0));
}

extern "C" void launch_route_scales_backward(cudaStream_t stream, const RouteScales *op) {
    const Routing &routing = op->route.routing;
    auto kernel = FOR_DTYPE(op->gradient_dtype, route_scales_backward);
    LAUNCH(kernel, grid_for(routing.experts), block_for(routing.tokens * routing.chosen, MAX_BLOCK),
           0, stream, *op);
}
