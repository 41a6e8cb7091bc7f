/* The runtime's double: memory, copies, events and errors. */
#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/dtype.h"
#include "tests/sim/selftest/scenario.h"

static void read_fresh_memory(void) {
    union {
        double f64;
        float f32;
        Bf16 bf16;
    } value;
    void *memory = new_device(NULL, 1000);
    fetch(&value, memory, sizeof value);
    CHECK((uintptr_t)memory % 256 == 0);
    CHECK(isnan(value.f64) && isnan(value.f32) && isnan(bf16_to_float(value.bf16)));
}

static void test_fresh_memory_is_aligned_and_poisoned(void **state) {
    (void)state;
    expect_pass(read_fresh_memory, "PROTECTION=keys");
    expect_pass(read_fresh_memory, "PROTECTION=pages");
}

static void read_device_memory_on_host(void) {
    int value = 1;
    CHECK(*(volatile int *)new_device(&value, sizeof value) == 1);
}

static void test_the_host_cannot_read_device_memory(void **state) {
    (void)state;
    expect_caught(read_device_memory_on_host, "PROTECTION=keys", "host code touched device memory");
    expect_caught(read_device_memory_on_host, "PROTECTION=pages",
                  "host code touched device memory");
}

static void fill_small_gpus(void) {
    int count;
    struct cudaDeviceProp properties;
    SUCCEEDS(cudaGetDeviceCount(&count));
    SUCCEEDS(cudaGetDeviceProperties(&properties, 1));
    CHECK(count == 2 && properties.totalGlobalMem == 4096 && strstr(properties.name, "Simulated"));
    CHECK(cudaSetDevice(2) == cudaErrorInvalidDevice);

    size_t available, total;
    void *first = new_device(NULL, 3072), *second;
    SUCCEEDS(cudaMemGetInfo(&available, &total));
    CHECK(available == 1024 && total == 4096);
    CHECK(cudaMalloc(&second, 2048) == cudaErrorMemoryAllocation);
    CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
    SUCCEEDS(cudaGetLastError());
    SUCCEEDS(cudaFree(first));
    CHECK(cudaFree(first) == cudaErrorInvalidValue);
    SUCCEEDS(cudaMalloc(&second, 2048));
}

static void find_no_gpu(void) {
    int count;
    CHECK(cudaGetDeviceCount(&count) == cudaErrorNoDevice);
}

static void test_gpus_have_the_chosen_number_and_size(void **state) {
    (void)state;
    expect_pass(fill_small_gpus, "DEVICES=2 MEMORY=4096");
    expect_pass(find_no_gpu, "DEVICES=0");
}

static void copy_out_of_bounds(void) {
    char host[16] = "", *device = new_device(NULL, 8);
    CHECK(cudaMemcpy(device, host, 9, cudaMemcpyHostToDevice) == cudaErrorInvalidValue);
    CHECK(cudaMemset(device + 1, 0, 8) == cudaErrorInvalidValue);
    CHECK(cudaMemset(host, 0, 8) == cudaErrorInvalidValue);
}

static void copy_host_pointer_as_device(void) {
    cudaMemcpyAsync(new_device(NULL, 8), new_pinned(8), 8, cudaMemcpyDeviceToDevice, new_stream());
}

static void test_copies_check_their_pointers(void **state) {
    (void)state;
    expect_pass(copy_out_of_bounds, "");
    expect_caught(copy_host_pointer_as_device, "", "against the stated direction");
}

static void copy_pageable(void) {
    cudaStream_t stream = new_stream();
    int value = 1, *device = new_device(NULL, sizeof value);
    SUCCEEDS(cudaMemcpyAsync(device, &value, sizeof value, cudaMemcpyHostToDevice, stream));
    value = 2;
    SUCCEEDS(cudaMemcpyAsync(&value, device, sizeof value, cudaMemcpyDeviceToHost, stream));
    CHECK(value == 1);
}

static void test_pageable_memory_is_free_again_when_a_copy_returns(void **state) {
    (void)state;
    expect_pass_in_every_order(copy_pageable);
}

static void use_events(void) {
    cudaStream_t stream = new_stream();
    cudaEvent_t untimed = new_event(), start, end;
    float milliseconds = -1;
    SUCCEEDS(cudaEventCreate(&start));
    SUCCEEDS(cudaEventCreate(&end));
    SUCCEEDS(cudaEventQuery(start));
    CHECK(cudaEventElapsedTime(&milliseconds, start, end) == cudaErrorInvalidResourceHandle);
    cudaGetLastError();

    SUCCEEDS(cudaEventRecord(start, stream));
    SUCCEEDS(cudaEventRecord(untimed, stream));
    SUCCEEDS(cudaEventRecord(end, stream));
    CHECK(cudaEventQuery(start) == cudaErrorNotReady);
    SUCCEEDS(cudaGetLastError());
    SUCCEEDS(cudaEventQuery(start));
    /* Waiting for one event has run nothing after it. */
    CHECK(cudaEventElapsedTime(&milliseconds, start, end) == cudaErrorNotReady);
    SUCCEEDS(cudaEventSynchronize(end));
    SUCCEEDS(cudaEventElapsedTime(&milliseconds, start, end));
    CHECK(milliseconds >= 0);
    CHECK(cudaEventElapsedTime(&milliseconds, start, untimed) == cudaErrorInvalidResourceHandle);

    SUCCEEDS(cudaEventDestroy(end));
    CHECK(cudaEventRecord(end, stream) == cudaErrorInvalidResourceHandle);
    SUCCEEDS(cudaStreamDestroy(stream));
    CHECK(cudaEventRecord(start, stream) == cudaErrorInvalidResourceHandle);
}

static void test_events_follow_the_documented_rules(void **state) {
    (void)state;
    expect_pass(use_events, "ORDER=late");
}

static void fail_second_allocation(void) {
    void *pointer;
    SUCCEEDS(cudaMalloc(&pointer, 1));
    CHECK(cudaMalloc(&pointer, 1) == cudaErrorMemoryAllocation);
    SUCCEEDS(cudaMalloc(&pointer, 1));
}

static void fail_for_good(void) {
    CHECK(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
    CHECK(cudaStreamSynchronize(NULL) == cudaErrorLaunchFailure);
}

static void test_a_chosen_call_can_fail(void **state) {
    (void)state;
    expect_pass(fail_second_allocation, "FAIL=cudaMalloc:2");
    expect_wrong_result(fail_second_allocation, "FAIL=cudaMalloc:2 FAULT_DEVICE=1");
    expect_pass(fail_for_good, "FAIL=cudaDeviceSynchronize:1:719");
}

static void fork_after_first_call(void) {
    SUCCEEDS(cudaDeviceSynchronize());
    if (fork() == 0)
        _exit(cudaDeviceSynchronize());
    int status;
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == cudaErrorInitializationError);
}

static void test_cuda_does_not_survive_a_fork(void **state) {
    (void)state;
    expect_pass(fork_after_first_call, "");
}

static void test_counters_are_written_on_request(void **state) {
    (void)state;
    const char *lines = scenario_file(read_fresh_memory, "COUNTERS_AT=copy", "COUNTERS");
    const char *last = strstr(lines, "}\n{\"at\": \"exit\"");
    assert_ptr_equal(strstr(lines, "{\"at\": \"copy\""), lines);
    assert_non_null(last);
    assert_non_null(strstr(last, "\"device_allocations\": 1,"));
    assert_non_null(strstr(last, "\"peak_device_bytes\": 1000,"));
    assert_non_null(strstr(last, "\"device_synchronizations\": 1,"));
}

int runtime_tests(void) {
    const struct CMUnitTest runtime[] = {
        cmocka_unit_test(test_fresh_memory_is_aligned_and_poisoned),
        cmocka_unit_test(test_the_host_cannot_read_device_memory),
        cmocka_unit_test(test_gpus_have_the_chosen_number_and_size),
        cmocka_unit_test(test_copies_check_their_pointers),
        cmocka_unit_test(test_pageable_memory_is_free_again_when_a_copy_returns),
        cmocka_unit_test(test_events_follow_the_documented_rules),
        cmocka_unit_test(test_a_chosen_call_can_fail),
        cmocka_unit_test(test_cuda_does_not_survive_a_fork),
        cmocka_unit_test(test_counters_are_written_on_request),
    };
    return cmocka_run_group_tests(runtime, NULL, NULL);
}
