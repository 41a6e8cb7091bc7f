/* Included ahead of every .cu file, so that a C++ compiler can build it for the simulator. It
 * stands in for what nvcc provides unasked: keywords, launches, built-in variables and intrinsics.
 */
#pragma once

#include <string.h>
#include <type_traits>

#include "tests/sim/kernel/shared.h"

/* The tag lets the simulator find the variable, and `used` stops the compiler from assuming that
 * only the kernel writes it. The toolkit's headers keep a definition that comes before them. */
#define __shared__ __attribute__((used, abi_tag(SIM_SHARED_TAG))) static
#define __launch_bounds__(...)
#define __grid_constant__

#include <cuda_runtime.h>

#include "tests/sim/core/accesses.h"
#include "tests/sim/kernel/grid.h"
#include "tests/sim/kernel/intrinsics.h"
#include "tests/sim/kernel/warp.h"
#include "tests/sim/kernel/wmma.h"

#define LAUNCH(kernel, grid, block, shared_bytes, stream, ...)                                     \
    sim::configure(kernel, grid, block, shared_bytes, stream)(__VA_ARGS__)

#define DYNAMIC_SHARED(name) float *const name = sim_dynamic_shared

#define NOTE_ACCESSES(count, size) sim_accesses_add(count, size)

namespace sim {

/* Converts a launch's arguments to the kernel's parameter types and captures them. */
template <typename... Parameters>
struct Launcher {
    SimLaunch launch;

    void operator()(Parameters... arguments) {
        auto call = [arguments...](const void *kernel) {
            reinterpret_cast<void (*)(Parameters...)>(const_cast<void *>(kernel))(arguments...);
        };
        using Call = decltype(call);
        static_assert(std::is_trivially_copyable_v<Call>, "arguments are copied as bytes");
        static_assert(sizeof call <= 4096, "a kernel takes at most 4 KiB of arguments");
#if __has_builtin(__builtin_clear_padding)
        __builtin_clear_padding(&call);
        launch.padding_cleared = true;
#endif
        launch.invoke = [](const void *kernel, const void *captured) {
            (*static_cast<const Call *>(captured))(kernel);
        };
        launch.arguments = &call;
        launch.argument_bytes = sizeof call;
        sim_launch(&launch);
        launch.arguments = nullptr;
    }
};

template <typename... Parameters>
Launcher<Parameters...> configure(void (*kernel)(Parameters...), dim3 grid, dim3 block,
                                  size_t shared_bytes, cudaStream_t stream) {
    SimLaunch launch = {};
    launch.kernel = reinterpret_cast<const void *>(kernel);
    launch.grid = grid;
    launch.block = block;
    launch.shared_bytes = shared_bytes;
    launch.stream = stream;
    return {launch};
}

} // namespace sim

/* The toolkit declares these two only for nvcc. */
template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute attribute,
                                 int value) {
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), attribute, value);
}

template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, void (*kernel)(Parameters...)) {
    return cudaFuncGetAttributes(attributes, reinterpret_cast<const void *>(kernel));
}
