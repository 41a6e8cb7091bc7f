#include <csignal>
#include <cstdlib>
#include <mutex>
#include <stdexcept>

#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

/* Last, because fail() is a macro here and a method in <iostream>. */
extern "C" {
#include "shard/collectives/gloo_link.h"
}

struct GlooLink {
    std::shared_ptr<gloo::rendezvous::Context> context;
    std::mutex mutex; /* guards the two below against gloo_link_abort() */
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> posted;
    bool aborted = false;
};

namespace {

class DirectoryStore : public gloo::rendezvous::Store {
public:
    explicit DirectoryStore(const Directory &source) : directory(source) {}

    void set(const std::string &key, const std::vector<char> &data) override {
        check(directory.publish(directory.context, key.c_str(), data.data(), (int64_t)data.size()));
    }

    std::vector<char> get(const std::string &key) override {
        void *value = nullptr;
        int64_t bytes = 0;
        check(directory.lookup(directory.context, key.c_str(), &value, &bytes));
        std::vector<char> data((char *)value, (char *)value + bytes);
        free(value);
        return data;
    }

    /* get() waits. */
    using Store::wait;
    void wait(const std::vector<std::string> &) override {}

private:
    static void check(Status status) {
        if (status != OK)
            throw std::runtime_error(error_message());
    }

    Directory directory;
};

Status open(const CollectiveSettings *settings, GlooLink *link) {
    /* Gloo writes without MSG_NOSIGNAL, so a dead peer could end this process with no message. */
    std::signal(SIGPIPE, SIG_IGN);
    gloo::transport::tcp::attr where;
    const char *interface = getenv("GLOO_SOCKET_IFNAME");
    if (interface && *interface && !settings->one_host)
        where.iface = interface;
    else
        where.hostname = settings->address;
    auto device = gloo::transport::tcp::CreateDevice(where);
    link->context = std::make_shared<gloo::rendezvous::Context>(settings->rank, settings->size);
    auto milliseconds = (int64_t)(1000 * settings->device->settings.timeout) + 1;
    link->context->setTimeout(std::chrono::milliseconds(milliseconds));
    DirectoryStore store(settings->directory);
    link->context->connectFullMesh(store, device);
    return OK;
}

Status run(GlooLink *link, const Transfer *transfers, int count) {
    {
        std::lock_guard<std::mutex> lock(link->mutex);
        if (link->aborted)
            return fail(ERROR_PEER, "the collective was aborted");
        for (int i = 0; i < count; i++)
            link->posted.push_back(
                link->context->createUnboundBuffer(transfers[i].data, transfers[i].bytes));
    }
    for (int i = 0; i < count; i++) {
        if (transfers[i].sending)
            link->posted[i]->send(transfers[i].peer, 0);
        else
            link->posted[i]->recv(transfers[i].peer, 0);
    }
    for (int i = 0; i < count; i++)
        if (!(transfers[i].sending ? link->posted[i]->waitSend() : link->posted[i]->waitRecv()))
            return fail(ERROR_PEER, "the collective was aborted");
    return OK;
}

Status try_run(GlooLink *link, const Transfer *transfers, int count) {
    try {
        return run(link, transfers, count);
    } catch (const std::exception &error) {
        if (strstr(error.what(), "Timed out"))
            return fail(ERROR_TIMEOUT, "a collective did not finish within --timeout");
        return fail(ERROR_PEER, "a collective failed in Gloo: %s", error.what());
    }
}

} // namespace

Status gloo_link_open(const CollectiveSettings *settings, GlooLink **link) {
    auto opened = std::make_unique<GlooLink>();
    try {
        TRY(open(settings, opened.get()));
    } catch (const std::exception &error) {
        return fail(ERROR_PEER, "cannot connect the ranks through Gloo: %s", error.what());
    }
    *link = opened.release();
    return OK;
}

void gloo_link_close(GlooLink *link) {
    delete link;
}

/* A transfer that was given up is still posted, and Gloo's thread would deliver it into memory that
 * the caller has freed by then. Destroying its buffer withdraws it. */
Status gloo_link_run(GlooLink *link, const Transfer *transfers, int count) {
    Status status = try_run(link, transfers, count);
    std::lock_guard<std::mutex> lock(link->mutex);
    link->posted.clear();
    return status;
}

void gloo_link_abort(GlooLink *link) {
    std::lock_guard<std::mutex> lock(link->mutex);
    link->aborted = true;
    for (auto &buffer : link->posted) {
        buffer->abortWaitRecv();
        buffer->abortWaitSend();
    }
}
