/* Runs cases: their variants, their workspace and their failures. */
#include "tests/operations/harness.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/operations/guards.h"
#include "tests/sample.h"

Harness harness;

static struct {
    char *allocation;
    int64_t bytes;
} workspace;

void case_fail(const char *format, ...) {
    char text[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_error("%s%s\n", harness.label, text);
    _fail(__FILE__, __LINE__);
    abort(); /* _fail() leaves the test, or outside one the process */
}

void require(Status status) {
    if (status != OK)
        case_fail("%s", error_message());
}

void harness_release_workspace(void) {
    if (!workspace.allocation)
        return;
    (void)device_wait_all(harness.device);
    harness.backend->release(harness.device, MEMORY_DEVICE, workspace.allocation);
    workspace.allocation = NULL;
}

Status harness_prepare(const Workload *workload) {
    int64_t bytes = harness.backend->workspace_bytes(&harness.settings, workload);
    if (!workspace.allocation || bytes != workspace.bytes) {
        harness_release_workspace();
        TRY(harness.backend->allocate(harness.device, MEMORY_DEVICE, bytes + 2 * GUARD_BYTES,
                                      (void **)&workspace.allocation));
        workspace.bytes = bytes;
        guards_write(workspace.allocation + GUARD_BYTES, bytes);
        repeat_on_device(workspace.allocation, GUARD_BYTES, GUARD_BYTES + bytes); /* NaNs */
    }
    TRY(device_wait_all(harness.device));
    return harness.backend->prepare(harness.device, workload, workspace.allocation + GUARD_BYTES);
}

void harness_prepare_norm(int64_t width) {
    require(harness_prepare(&(Workload){.dtype = DTYPE_BF16, .norm_width = width}));
}

void harness_prepare_fp8(void) {
    require(harness_prepare(&(Workload){.dtype = DTYPE_BF16, .norm_width = 1, .fp8 = true}));
}

int64_t huge_repeats(int64_t elements) {
    /* A fifth of the tensor lies past the limit, so that losing that part shows in a sum. */
    return harness.mode == MODE_HUGE ? divide_up(harness.huge_elements / 4 * 5, elements) : 1;
}

/* Returns how many buffers the case made. */
static int check_variant(Check check, const void *parameters, int index, DType dtype,
                         uint32_t misaligned) {
    snprintf(harness.label, sizeof harness.label, "case %d, %s, misaligned buffers %#x: ", index,
             dtype_name(dtype), misaligned);
    harness.misaligned = misaligned;
    harness.bits_may_vary = false;
    check(parameters, dtype);
    guards_check("the workspace", workspace.allocation + GUARD_BYTES, workspace.bytes);
    int made = buffers_count();
    buffers_free();
    return made;
}

static bool takes_case(int index) {
    return index == 0 || sample_takes(harness.test, harness.sampled_cases++, harness.one_in);
}

void check_cases(Check check, const void *cases, size_t size, int count, Placements placements,
                 DType last) {
    for (int index = 0; index < count; index++) {
        const void *parameters = (const char *)cases + (size_t)index * size;
        const bool is_huge = harness.mode == MODE_HUGE;
        const DType end = is_huge || index % 3 != 0 ? DTYPE_BF16 : last;
        for (DType dtype = is_huge ? DTYPE_BF16 : DTYPE_F32; dtype <= end; dtype++) {
            if (!takes_case(index))
                continue;
            int made = check_variant(check, parameters, index, dtype, 0);
            if (placements != PLACE_ALIGNED)
                check_variant(check, parameters, index, dtype, UINT32_MAX);
            for (int i = 0; placements == PLACE_EACH && i < made; i++)
                check_variant(check, parameters, index, dtype, 1u << i);
        }
    }
}

static void forward_at(const Derivative *derivative, int64_t i, double value) {
    buffer_set(derivative->x, i, value);
    buffers_upload();
    derivative->forward(derivative->op);
    buffer_download(derivative->out);
}

/* A step of the cube root of the roundoff makes a central difference's truncation error, step², and
 * its rounding error, roundoff / step, equal. Each is relative to the outputs that moved. */
void check_derivative(const Derivative *derivative) {
    const double step = cbrt(F32_ROUNDOFF);
    Buffer *x = derivative->x, *out = derivative->out;
    double *above = case_doubles(out->count);
    for (int64_t i = 0; i < x->count; i++) {
        double centre = x->values[i];
        double high = round_to(DTYPE_F32, centre + step), low = round_to(DTYPE_F32, centre - step);
        forward_at(derivative, i, high);
        memcpy(above, out->values, (size_t)out->count * sizeof *above);
        forward_at(derivative, i, low);
        buffer_set(x, i, centre);

        double slope = 0, magnitude = 1;
        for (int64_t j = 0; j < out->count; j++) {
            slope += derivative->d_out[j] * (above[j] - out->values[j]) / (high - low);
            if (above[j] != out->values[j])
                magnitude += fabs(derivative->d_out[j] * above[j]);
        }
        if (!(fabs(slope - derivative->gradient[i]) <= 8 * step * step * magnitude))
            case_fail("the gradient of %s[%" PRId64 "] is %.9g, but finite differences give %.9g",
                      x->name, i, derivative->gradient[i], slope);
    }
}
