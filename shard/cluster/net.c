#include "shard/cluster/net.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"

/* A host that acknowledges nothing for this long is dead. A process that has merely stalled still
 * has its kernel answer for it, and is given the whole of --timeout. */
enum { DEAD_HOST_MILLISECONDS = 7000 };

static void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

static void tune(int socket) {
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, DEAD_HOST_MILLISECONDS);
}

static int resolve(const char *host, int port, struct addrinfo **list) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    return getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, list);
}

static int open_socket(const struct addrinfo *where) {
    return socket(where->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

void net_close(int *socket) {
    int reason = errno;
    if (*socket >= 0)
        close(*socket);
    *socket = -1;
    errno = reason;
}

static int listen_on(const char *address, int port) {
    struct addrinfo *where;
    if (resolve(address, port, &where) != 0) {
        errno = EADDRNOTAVAIL;
        return -1;
    }
    int listener = open_socket(where);
    if (listener >= 0) {
        set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
        if (where->ai_family == AF_INET6)
            set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
        if (bind(listener, where->ai_addr, where->ai_addrlen) != 0 || listen(listener, 4096) != 0)
            net_close(&listener);
    }
    freeaddrinfo(where);
    return listener;
}

Status net_listen(const char *address, int port, int *listener) {
    *listener = listen_on(address ? address : "::", port);
    if (*listener < 0 && !address && errno != EADDRINUSE)
        *listener = listen_on("0.0.0.0", port);
    return *listener >= 0 ? OK : fail_errno(ERROR_SYSTEM, "cannot listen on port %d", port);
}

int net_accept(int listener) {
    int accepted = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (accepted >= 0)
        tune(accepted);
    return accepted;
}

static bool wait_ready(int socket, short events, double deadline) {
    for (;;) {
        double left = deadline - clock_now();
        int milliseconds = left <= 0 ? 0 : left > 1 ? 1000 : (int)(left * 1000) + 1;
        if (poll(&(struct pollfd){socket, events, 0}, 1, milliseconds) > 0)
            return true;
        if (left <= 0)
            return false;
    }
}

bool net_wait_readable(int socket, double deadline) {
    return wait_ready(socket, POLLIN, deadline);
}

/* Retrying a free local port can hit on that very port as the source, which TCP allows. */
static bool connected_to_itself(int socket) {
    struct sockaddr_storage own = {0}, peer = {0};
    getsockname(socket, (struct sockaddr *)&own, &(socklen_t){sizeof own});
    getpeername(socket, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    return memcmp(&own, &peer, sizeof own) == 0;
}

static int connect_once(const struct addrinfo *where, double deadline) {
    int connection = open_socket(where), reason = ETIMEDOUT;
    if (connection < 0)
        return -1;
    set_option(connection, SOL_SOCKET, SO_REUSEADDR, 1);
    if (connect(connection, where->ai_addr, where->ai_addrlen) != 0 && errno != EINPROGRESS)
        reason = errno;
    else if (wait_ready(connection, POLLOUT, deadline))
        getsockopt(connection, SOL_SOCKET, SO_ERROR, &reason, &(socklen_t){sizeof reason});
    if (reason == 0 && connected_to_itself(connection))
        reason = ECONNREFUSED;
    errno = reason;
    if (reason != 0)
        net_close(&connection);
    return connection;
}

Status net_connect(const char *host, int port, double deadline, int *socket) {
    for (int attempt = 1;; attempt++) {
        struct addrinfo *list;
        int unknown = resolve(host, port, &list);
        const char *reason = gai_strerror(unknown);
        if (!unknown) {
            *socket = -1;
            for (const struct addrinfo *where = list; where && *socket < 0; where = where->ai_next)
                *socket =
                    connect_once(where, deadline < clock_now() + 5 ? deadline : clock_now() + 5);
            reason = strerror(errno);
            freeaddrinfo(list);
            if (*socket >= 0) {
                tune(*socket);
                return OK;
            }
        }
        if (clock_now() > deadline)
            return fail(ERROR_TIMEOUT, "cannot reach %s port %d: %s", host, port, reason);
        clock_sleep(attempt < 50 ? 0.005 * attempt : 0.25);
    }
}

static Status transfer(int socket, bool sending, char *data, int64_t bytes, double deadline) {
    while (bytes > 0) {
        ssize_t moved = sending ? send(socket, data, (size_t)bytes, MSG_NOSIGNAL)
                                : recv(socket, data, (size_t)bytes, 0);
        if (moved > 0) {
            data += moved;
            bytes -= moved;
        } else if (moved == 0) {
            return fail(ERROR_PEER, "the connection was closed");
        } else if (errno != EAGAIN && errno != EINTR) {
            return fail_errno(ERROR_PEER, "the connection broke");
        } else if (!wait_ready(socket, sending ? POLLOUT : POLLIN, deadline)) {
            return fail(ERROR_TIMEOUT, "no answer within --timeout");
        }
    }
    return OK;
}

Status net_send(int socket, const void *data, int64_t bytes, double deadline) {
    return transfer(socket, true, (char *)data, bytes, deadline);
}

Status net_receive(int socket, void *data, int64_t bytes, double deadline) {
    return transfer(socket, false, data, bytes, deadline);
}

static Address describe(int socket, bool peer, int *port) {
    struct sockaddr_storage storage;
    struct sockaddr *where = (struct sockaddr *)&storage;
    socklen_t length = sizeof storage;
    Address address = {""};
    char service[16] = "0";
    if ((peer ? getpeername(socket, where, &length) : getsockname(socket, where, &length)) == 0)
        getnameinfo(where, length, address.text, sizeof address.text, service, sizeof service,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    /* An IPv4 peer of a listener that serves both families. */
    if (strncmp(address.text, "::ffff:", 7) == 0)
        memmove(address.text, address.text + 7, sizeof address.text - 7);
    *port = (int)strtol(service, NULL, 10);
    return address;
}

int net_port(int socket) {
    int port;
    describe(socket, false, &port);
    return port;
}

Address net_own_address(int socket) {
    return describe(socket, false, &(int){0});
}

Address net_peer_address(int socket) {
    return describe(socket, true, &(int){0});
}

bool net_is_loopback(const char *host) {
    return strcmp(host, "localhost") == 0 || strcmp(host, "::1") == 0 ||
           (strncmp(host, "127.", 4) == 0 && host[strspn(host, "0123456789.")] == '\0');
}
