/* A case's buffers, from their first contents to the check of their results. */
#include <assert.h>
#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tests/operations/guards.h"
#include "tests/operations/harness.h"

enum { MAX_BUFFERS = 32 };
enum { EXPECT_UNCHANGED, EXPECT_BETWEEN, EXPECT_ANYTHING };

static Buffer buffers[MAX_BUFFERS];
static double *arrays[MAX_BUFFERS];
static int buffer_count, array_count;
static uint64_t random_position;

double case_random(void) {
    return random_uniform(0x7E55E7A, random_position++);
}

double *case_doubles(int64_t count) {
    assert(array_count < MAX_BUFFERS);
    return arrays[array_count++] = NEW(double, count + 1);
}

double round_to(DType dtype, double value) {
    if (dtype == DTYPE_F64)
        return value;
    if (dtype_is_fp8(dtype))
        return fp8_to_float(dtype, fp8_from_float(dtype, (float)value));
    return dtype_round(dtype, (float)value);
}

static double element(DType dtype, const void *array, int64_t i) {
    if (dtype == DTYPE_F64)
        return ((const double *)array)[i];
    if (dtype_is_fp8(dtype))
        return fp8_to_float(dtype, ((const Fp8 *)array)[i]);
    return dtype_get(dtype, array, i);
}

static int64_t host_bytes(const Buffer *buffer) {
    return buffer->count * dtype_size(buffer->dtype);
}

static void take_contents(Buffer *buffer, const void *contents) {
    memcpy(buffer->host, contents, (size_t)host_bytes(buffer));
    for (int64_t i = 0; i < buffer->count; i++)
        buffer->values[i] = element(buffer->dtype, contents, i);
}

Buffer *buffer_new(const char *name, DType dtype, int64_t count, int64_t repeats) {
    assert(buffer_count < MAX_BUFFERS);
    int64_t shift = (harness.misaligned >> buffer_count & 1) * dtype_size(dtype);
    Buffer *buffer = &buffers[buffer_count++];
    *buffer = (Buffer){.name = name,
                       .dtype = dtype,
                       .count = count,
                       .repeats = repeats,
                       .values = NEW(double, count + 1),
                       .low = NEW(double, count + 1),
                       .high = NEW(double, count + 1),
                       .expectations = NEW(uint8_t, count + 1)};
    const Backend *backend = harness.backend;
    int64_t bytes = host_bytes(buffer);
    require(backend->allocate(harness.device, MEMORY_DEVICE,
                              shift + bytes * repeats + 2 * GUARD_BYTES,
                              (void **)&buffer->allocation));
    require(backend->allocate(harness.device, MEMORY_HOST, 2 * bytes + 1, &buffer->host));
    buffer->data = buffer->allocation + GUARD_BYTES + shift;
    buffer->staging = (char *)buffer->host + bytes;
    poison(buffer->staging, bytes);
    take_contents(buffer, buffer->staging);
    return buffer;
}

void buffer_set(Buffer *buffer, int64_t i, double value) {
    assert(0 <= i && i < buffer->count);
    if (buffer->dtype == DTYPE_F64)
        ((double *)buffer->host)[i] = value;
    else if (dtype_is_fp8(buffer->dtype))
        ((Fp8 *)buffer->host)[i] = fp8_from_float(buffer->dtype, (float)value);
    else
        dtype_set(buffer->dtype, buffer->host, i, (float)value);
    buffer->values[i] = element(buffer->dtype, buffer->host, i);
}

Buffer *buffer_random(const char *name, DType dtype, int64_t count, int64_t repeats, double scale) {
    Buffer *buffer = buffer_new(name, dtype, count, repeats);
    for (int64_t i = 0; i < count; i++)
        buffer_set(buffer, i, (2 * case_random() - 1) * scale);
    return buffer;
}

Buffer *buffer_scalar(const char *name, double value) {
    Buffer *buffer = buffer_new(name, DTYPE_F32, 1, 1);
    buffer_set(buffer, 0, value);
    return buffer;
}

Buffer *buffer_matrix(const char *name, DType dtype, int64_t rows, int64_t columns, int64_t stride,
                      int64_t repeats) {
    Buffer *buffer = buffer_new(name, dtype, rows * stride, repeats);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            buffer_set(buffer, row * stride + column, 2 * case_random() - 1);
    return buffer;
}

Buffer *buffer_integers(const char *name, int64_t count, int64_t repeats) {
    return buffer_new(name, DTYPE_F32, count, repeats);
}

int buffers_count(void) {
    return buffer_count;
}

void buffers_free(void) {
    (void)device_wait_all(harness.device); /* a failure has been reported by the case itself */
    while (buffer_count > 0) {
        Buffer *buffer = &buffers[--buffer_count];
        if (buffer->allocation)
            harness.backend->release(harness.device, MEMORY_DEVICE, buffer->allocation);
        if (buffer->host)
            harness.backend->release(harness.device, MEMORY_HOST, buffer->host);
        free(buffer->values);
        free(buffer->low);
        free(buffer->high);
        free(buffer->expectations);
    }
    while (array_count > 0)
        free(arrays[--array_count]);
    random_position = 0;
}

void buffers_upload(void) {
    for (Buffer *buffer = buffers; buffer < buffers + buffer_count; buffer++) {
        int64_t bytes = host_bytes(buffer);
        if (bytes > 0)
            queue_copy(&(Copy){COPY_TO_DEVICE, buffer->data, buffer->host, bytes});
        repeat_on_device(buffer->data, bytes, bytes * buffer->repeats);
        guards_write(buffer->data, bytes * buffer->repeats);
    }
}

static void stage(Buffer *buffer, int64_t repeat) {
    int64_t bytes = host_bytes(buffer);
    if (bytes > 0)
        queue_copy(
            &(Copy){COPY_TO_HOST, buffer->staging, (char *)buffer->data + repeat * bytes, bytes});
    require(device_wait_stream(harness.device, STREAM_COMPUTE));
}

void buffer_download(Buffer *buffer) {
    stage(buffer, 0);
    take_contents(buffer, buffer->staging);
}

void expect_between(Buffer *buffer, int64_t i, double low, double high) {
    assert(0 <= i && i < buffer->count);
    buffer->expectations[i] = EXPECT_BETWEEN;
    buffer->low[i] = low;
    buffer->high[i] = high;
}

void expect(Buffer *buffer, int64_t i, double value, double slack) {
    /* A factor this small may be flushed to zero, since a product of two would be subnormal. */
    if (slack > 0)
        slack += sqrt((double)FLT_MIN);
    expect_between(buffer, i, round_to(buffer->dtype, value - slack),
                   round_to(buffer->dtype, value + slack));
}

void expect_anything(Buffer *buffer, int64_t first, int64_t count) {
    assert(0 <= first && first + count <= buffer->count);
    memset(buffer->expectations + first, EXPECT_ANYTHING, (size_t)count);
}

/* Checks one of the device's copies, and folds its bits into `digest`. */
static void check_repeat(Buffer *buffer, int64_t repeat, uint64_t *digest) {
    stage(buffer, repeat);
    int64_t size = dtype_size(buffer->dtype);
    for (int64_t i = 0; i < buffer->count; i++) {
        double got = element(buffer->dtype, buffer->staging, i);
        double low = buffer->low[i], high = buffer->high[i];
        int64_t index = repeat * buffer->count + i;
        uint64_t bits = 0, old_bits = 0;
        memcpy(&bits, buffer->staging + i * size, (size_t)size);
        memcpy(&old_bits, (char *)buffer->host + i * size, (size_t)size);
        if (buffer->expectations[i] == EXPECT_UNCHANGED && bits != old_bits)
            case_fail("%s[%" PRId64 "] must not be written, but went from %.9g to %.9g",
                      buffer->name, index, buffer->values[i], got);
        if (buffer->expectations[i] == EXPECT_BETWEEN &&
            !(isnan(low) ? isnan(got) : low <= got && got <= high))
            case_fail("%s[%" PRId64 "] is %.9g, outside [%.9g, %.9g]", buffer->name, index, got,
                      low, high);
        *digest = random_mix(*digest ^ bits);
    }
}

static uint64_t check_buffer(Buffer *buffer) {
    uint64_t digest = 0;
    int64_t samples = min64(buffer->repeats, 11);
    for (int64_t sample = 0; sample < samples; sample++)
        check_repeat(buffer, (buffer->repeats - 1) * sample / max64(samples - 1, 1), &digest);
    guards_check(buffer->name, buffer->data, host_bytes(buffer) * buffer->repeats);
    return digest;
}

void run(Queue queue, const void *op) {
    uint64_t digests[MAX_BUFFERS] = {0};
    for (int pass = 0; pass < 2; pass++) {
        buffers_upload();
        queue(op);
        for (int i = 0; i < buffer_count; i++) {
            uint64_t digest = check_buffer(&buffers[i]);
            if (pass == 1 && digest != digests[i] && !harness.bits_may_vary)
                case_fail("%s has other bits on a second run", buffers[i].name);
            digests[i] = digest;
        }
    }
    for (Buffer *buffer = buffers; buffer < buffers + buffer_count; buffer++) {
        buffer_download(buffer);
        memset(buffer->expectations, EXPECT_UNCHANGED, (size_t)buffer->count);
    }
}
