#include "kernels/device.h"

#include <assert.h>

#include "base/clock.h"

/* How long a wait blocks between looks at the watchers. */
static const double POLL_SECONDS = 0.05;

void workload_add_attention(Workload *workload, const AttentionShape *shape) {
    for (int i = 0; i < workload->attention_count; i++)
        if (shapes_equal(&workload->attention[i], shape))
            return;
    assert(workload->attention_count < MAX_ATTENTION_SHAPES);
    workload->attention[workload->attention_count++] = *shape;
}

Status device_check_settings(const Backend *backend, const DeviceSettings *settings,
                             const Workload *workload) {
    if (settings->graphs && !backend->has_graphs)
        return fail(ERROR_INPUT, "--cuda-graphs needs --device cuda; leave it out on the CPU");
    return backend->check(settings, workload);
}

Status device_open(const Backend *backend, const DeviceSettings *settings, Device **device) {
    TRY(device_check_settings(backend, settings, NULL));
    Device *opened;
    TRY(backend->open(settings, &opened));
    opened->backend = backend;
    opened->settings = *settings;
    pthread_mutex_init(&opened->mutex, NULL);
    Status status = backend->event_create(opened, false, &opened->drained);
    if (status != OK) {
        backend->close(opened);
        return status;
    }
    *device = opened;
    return OK;
}

void device_close(Device *device) {
    if (!device)
        return;
    device->backend->event_destroy(device, device->drained);
    device->backend->close(device);
}

void device_fail(Device *device, Status status) {
    if (status == OK)
        return;
    pthread_mutex_lock(&device->mutex);
    failure_keep(&device->failure, status);
    for (DeviceWatcher *watcher = device->watchers; watcher; watcher = watcher->next)
        if (watcher->interrupt)
            watcher->interrupt(watcher->context);
    pthread_mutex_unlock(&device->mutex);
}

bool device_failed(Device *device) {
    pthread_mutex_lock(&device->mutex);
    bool failed = device->failure.status != OK;
    pthread_mutex_unlock(&device->mutex);
    return failed;
}

Status device_check(Device *device) {
    for (DeviceWatcher *watcher = device->watchers; watcher; watcher = watcher->next)
        if (watcher->poll)
            device_fail(device, watcher->poll(watcher->context));
    return device_failed(device) ? failure_raise(&device->failure) : OK;
}

bool device_begin_call(Device *device) {
    pthread_mutex_lock(&device->mutex);
    bool valid = device->failure.status == OK;
    device->calls++;
    device->in_call = valid;
    pthread_mutex_unlock(&device->mutex);
    return valid;
}

void device_end_call(Device *device, Status status) {
    pthread_mutex_lock(&device->mutex);
    device->in_call = false;
    pthread_mutex_unlock(&device->mutex);
    device_fail(device, status);
}

int64_t device_open_call(Device *device) {
    pthread_mutex_lock(&device->mutex);
    int64_t call = device->in_call ? device->calls : 0;
    pthread_mutex_unlock(&device->mutex);
    return call;
}

void device_watch(Device *device, DeviceWatcher *watcher) {
    pthread_mutex_lock(&device->mutex);
    watcher->next = device->watchers;
    device->watchers = watcher;
    pthread_mutex_unlock(&device->mutex);
}

void device_unwatch(Device *device, DeviceWatcher *watcher) {
    pthread_mutex_lock(&device->mutex);
    for (DeviceWatcher **link = &device->watchers; *link; link = &(*link)->next)
        if (*link == watcher) {
            *link = watcher->next;
            break;
        }
    pthread_mutex_unlock(&device->mutex);
}

Status device_wait_event(Device *device, Event *event) {
    double timeout = device->settings.timeout, deadline = clock_now() + timeout;
    while (!device->backend->event_done(device, event, POLL_SECONDS)) {
        if (clock_now() > deadline)
            device_fail(device, fail(ERROR_TIMEOUT,
                                     "queued work did not finish in %g s: a rank or the device has "
                                     "stalled, or --timeout is too short",
                                     timeout));
        TRY(device_check(device));
    }
    return device_check(device);
}

Status device_wait_stream(Device *device, Stream stream) {
    device->backend->record(device, stream, device->drained);
    return device_wait_event(device, device->drained);
}

Status device_wait_all(Device *device) {
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        TRY(device_wait_stream(device, (Stream)stream));
    return OK;
}
