/* Kernels as fibres. */
#include <cuda_bf16.h>
#include <stdio.h>

#include "kernels/cuda/common/launch.cuh"
#include "tests/sim/selftest/scenario.h"

namespace {

constexpr unsigned ALL_LANES = ~0u;

/* Launches a kernel on `count` poisoned floats, and returns them. */
const float *run(void (*kernel)(float *), dim3 grid, dim3 block, size_t shared_bytes, int count) {
    static float result[1024];
    auto *out = static_cast<float *>(new_device(nullptr, count * sizeof(float)));
    LAUNCH(kernel, grid, block, shared_bytes, nullptr, out);
    SUCCEEDS(cudaGetLastError());
    fetch(result, out, count * sizeof(float));
    return result;
}

template <typename T>
__device__ T block_sum(T value) {
    __shared__ T partial[32];
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 == 0)
        partial[threadIdx.x / 32] = value;
    __syncthreads();
    T sum = 0;
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++)
        sum += partial[warp];
    return sum;
}

__global__ void sum_indices(float *out) {
    double sum = block_sum<double>(threadIdx.x + blockIdx.x);
    if (threadIdx.x == blockDim.x / 2)
        out[blockIdx.x] = static_cast<float>(sum);
}

void block_sums() {
    const float *sums = run(sum_indices, 3, 1024, 0, 3);
    for (int block = 0; block < 3; block++)
        CHECK(sums[block] == 1023 * 512 + 1024 * block);
}

void test_blocks_reduce_with_shuffles_and_barriers(void **) {
    expect_pass_in_every_order(block_sums);
}

__global__ void write_position(float *out) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[block * 42 + thread] = static_cast<float>(block * 42 + thread);
}

void test_every_thread_of_three_dimensions_runs(void **) {
    expect_pass_in_every_order([] {
        const float *positions = run(write_position, dim3(2, 3, 4), dim3(7, 2, 3), 0, 24 * 42);
        for (int i = 0; i < 24 * 42; i++)
            CHECK(positions[i] == i);
    });
}

__global__ void use_intrinsics(float *) {
    __shared__ unsigned counter;
    int lane = static_cast<int>(threadIdx.x % 32);
    CHECK(__shfl_sync(ALL_LANES, lane, 3, 8) == lane / 8 * 8 + 3);
    CHECK(__shfl_up_sync(ALL_LANES, lane, 2, 16) == (lane % 16 < 2 ? lane : lane - 2));
    CHECK(__shfl_down_sync(ALL_LANES, lane, 5) == (lane > 26 ? lane : lane + 5));
    CHECK(__ballot_sync(ALL_LANES, lane % 4 == 0) == 0x11111111u);
    CHECK(__any_sync(ALL_LANES, lane == 9) && !__all_sync(ALL_LANES, lane != 9));
    if (lane >= 16)
        CHECK(__shfl_xor_sync(0xFFFF0000u, lane, 1) == (lane ^ 1));
    __syncwarp();
    counter = 0;
    CHECK(__syncthreads_count(lane < 3) == 6);
    atomicAdd(&counter, 2);
    CHECK(__syncthreads_or(lane == 1) && counter == 128);
    CHECK(__bfloat162float(__float2bfloat16(257.0f)) == 256 && rsqrtf(4) == 0.5f);
}

void test_intrinsics_give_known_answers(void **) {
    expect_pass_in_every_order([] { run(use_intrinsics, 2, 64, 0, 1); });
}

template <typename T>
__global__ void read_then_write_shared(float *out) {
    __shared__ T fixed[4];
    DYNAMIC_SHARED(dynamic);
    out[blockIdx.x] = isnan(fixed[3]) && isnan(dynamic[3]);
    fixed[3] = dynamic[3] = 1;
}

void test_shared_memory_is_poisoned_for_every_block(void **) {
    expect_pass(
        [] {
            const float *poisoned = run(read_then_write_shared<float>, 3, 1, 16, 3);
            CHECK(poisoned[0] == 1 && poisoned[1] == 1 && poisoned[2] == 1);
        },
        "");
}

__global__ void double_each(float *out) {
    out[threadIdx.x] *= 2;
}

void test_a_global_overrun_is_caught(void **) {
    expect_caught([] { run(double_each, 1, 65, 0, 64); }, "", "outside its memory");
    expect_caught([] { run(double_each, 1, 34, 0, 33); }, "", "wrote outside the allocation");
}

__global__ void fill_static_shared(float *) {
    __shared__ float values[32];
    values[threadIdx.x] = 1;
}

__global__ void fill_dynamic_shared(float *) {
    DYNAMIC_SHARED(values);
    values[threadIdx.x] = 1;
}

void test_a_shared_overrun_is_caught(void **) {
    expect_caught([] { run(fill_static_shared, 1, 33, 0, 1); }, "", "indexed past an array");
    expect_caught([] { run(fill_dynamic_shared, 1, 33, 128, 1); }, "", "outside its memory");
    expect_caught([] { run(fill_dynamic_shared, 1, 34, 132, 1); }, "", "outside its dynamic");
}

__global__ void copy_vector(float *out) {
    *reinterpret_cast<float4 *>(out) = *reinterpret_cast<const float4 *>(out + 4 + threadIdx.x);
}

void test_a_misaligned_vector_load_is_caught(void **) {
    expect_pass([] { run(copy_vector, 1, 1, 0, 16); }, "");
    expect_caught([] { run(copy_vector, 1, 2, 0, 16); }, "", "misaligned");
}

/* One thread writes and all read, so only orders in which a reader comes first show the fault. */
template <int WRITER>
__global__ void broadcast_without_barrier(float *out) {
    __shared__ float value;
    if (threadIdx.x == WRITER)
        value = 7;
    out[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

template <int WRITER>
void broadcast() {
    const float *values = run(broadcast_without_barrier<WRITER>, 2, 64, 0, 128);
    for (int i = 0; i < 128; i++)
        CHECK(values[i] == 7);
}

void test_a_missing_barrier_changes_the_result(void **) {
    expect_wrong_result(broadcast<0>, "ORDER=early");
    expect_wrong_result(broadcast<0>, "ORDER=late");
    expect_wrong_result(broadcast<63>, "ORDER=early");
    expect_wrong_result(broadcast<63>, "ORDER=late");
    expect_wrong_result(broadcast<0>, "ORDER=1");
}

void test_a_listed_barrier_can_be_dropped(void **) {
    char site[64], settings[128];
    assert_int_equal(sscanf(scenario_file(block_sums, "", "SITES"), "%63s", site), 1);
    assert_non_null(strstr(site, "barrier-kernel_tests.cu:"));
    snprintf(settings, sizeof settings, "DROP=%s", site);
    expect_wrong_result(block_sums, settings);
}

__global__ void leave_before_barrier(float *) {
    if (threadIdx.x < 40)
        __syncthreads();
}

__global__ void meet_at_two_barriers(float *) {
    if (threadIdx.x < 32) // NOLINT(bugprone-branch-clone)
        __syncthreads();
    else
        __syncthreads();
}

__global__ void shuffle_in_some_lanes(float *out) {
    if (threadIdx.x < 20)
        *out = __shfl_xor_sync(ALL_LANES, 1.0f, 16);
}

__global__ void shuffle_beside_barrier(float *out) {
    shuffle_in_some_lanes(out);
    __syncthreads();
}

void test_divergence_is_caught(void **) {
    expect_caught([] { run(leave_before_barrier, 1, 64, 0, 1); }, "", "only 40 of 64 threads");
    expect_caught([] { run(meet_at_two_barriers, 1, 64, 0, 1); }, "", "threads wait at both");
    expect_caught([] { run(shuffle_in_some_lanes, 1, 32, 0, 1); }, "", "which has exited");
    expect_caught([] { run(shuffle_beside_barrier, 1, 32, 0, 1); }, "", "divergent warp");
}

struct Store {
    bool twice;
    float *to;
    float value;
};

__global__ void store(Store arguments) {
    *arguments.to = arguments.twice ? 2 * arguments.value : arguments.value;
}

void test_arguments_are_captured_at_launch(void **) {
    expect_pass_in_every_order([] {
        Store arguments;
        void *leftovers[] = {&arguments, &arguments, &arguments}; /* these stay in the padding */
        memcpy(&arguments, static_cast<void *>(leftovers), sizeof arguments);
        arguments.twice = true;
        arguments.to = static_cast<float *>(new_device(nullptr, sizeof(float)));
        arguments.value = 3;
        LAUNCH(store, 1, 1, 0, new_stream(), arguments);
        arguments.value = 4;
        fetch(&arguments.value, arguments.to, sizeof(float));
        CHECK(arguments.value == 6);
    });
}

void store_to_host(float *pointer) {
    LAUNCH(store, 1, 1, 0, nullptr, Store{false, pointer, 1});
    CHECK(cudaDeviceSynchronize() == cudaErrorIllegalAddress);
    void *more;
    cudaGetLastError();
    CHECK(cudaMalloc(&more, 1) == cudaErrorIllegalAddress);
    CHECK(cudaGetLastError() == cudaErrorIllegalAddress);
}

void test_a_host_pointer_fails_the_kernel_for_good(void **) {
    static float on_host;
    expect_pass([] { store_to_host(&on_host); }, "");
    expect_pass([] { store_to_host(static_cast<float *>(new_pinned(sizeof(float)))); }, "");
}

cudaError_t try_launch(dim3 grid, dim3 block, size_t shared_bytes) {
    LAUNCH(fill_static_shared, grid, block, shared_bytes, nullptr, nullptr);
    return cudaGetLastError();
}

void test_launch_limits_are_enforced(void **) {
    expect_pass(
        [] {
            constexpr auto DYNAMIC_LIMIT = cudaFuncAttributeMaxDynamicSharedMemorySize;
            constexpr int PLAIN = 48 * 1024 - 128, OPT_IN = 227 * 1024 - 128;
            CHECK(try_launch(0, 1, 0) == cudaErrorInvalidConfiguration);
            CHECK(try_launch(dim3(1, 65536), 1, 0) == cudaErrorInvalidConfiguration);
            CHECK(try_launch(1, dim3(32, 33), 0) == cudaErrorInvalidConfiguration);
            CHECK(try_launch(1, dim3(1, 1, 65), 0) == cudaErrorInvalidConfiguration);
            SUCCEEDS(try_launch(1, 1, PLAIN));
            CHECK(try_launch(1, 1, PLAIN + 1) == cudaErrorInvalidValue);
            SUCCEEDS(cudaFuncSetAttribute(fill_static_shared, DYNAMIC_LIMIT, OPT_IN));
            SUCCEEDS(try_launch(1, 1, OPT_IN));
            CHECK(cudaFuncSetAttribute(fill_static_shared, DYNAMIC_LIMIT, OPT_IN + 1) ==
                  cudaErrorInvalidValue);
            SUCCEEDS(cudaDeviceSynchronize());
        },
        "");
}

void test_launches_are_counted_by_kernel(void **) {
    assert_non_null(
        strstr(scenario_file(block_sums, "", "COUNTERS"), "\"launches\": {\"sum_indices\": 1}}\n"));
}

} // namespace

int kernel_tests() {
    const CMUnitTest kernels[] = {
        cmocka_unit_test(test_blocks_reduce_with_shuffles_and_barriers),
        cmocka_unit_test(test_every_thread_of_three_dimensions_runs),
        cmocka_unit_test(test_intrinsics_give_known_answers),
        cmocka_unit_test(test_shared_memory_is_poisoned_for_every_block),
        cmocka_unit_test(test_a_global_overrun_is_caught),
        cmocka_unit_test(test_a_shared_overrun_is_caught),
        cmocka_unit_test(test_a_misaligned_vector_load_is_caught),
        cmocka_unit_test(test_a_missing_barrier_changes_the_result),
        cmocka_unit_test(test_a_listed_barrier_can_be_dropped),
        cmocka_unit_test(test_divergence_is_caught),
        cmocka_unit_test(test_arguments_are_captured_at_launch),
        cmocka_unit_test(test_a_host_pointer_fails_the_kernel_for_good),
        cmocka_unit_test(test_launch_limits_are_enforced),
        cmocka_unit_test(test_launches_are_counted_by_kernel),
    };
    return cmocka_run_group_tests(kernels, nullptr, nullptr);
}
