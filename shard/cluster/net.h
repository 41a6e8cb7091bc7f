/* Non-blocking TCP sockets whose every wait ends at a deadline on clock_now(). */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/host/host.h"

/* A numeric IPv4 or IPv6 address. */
typedef struct {
    char text[64];
} Address;

/* A connection, and the host at its other end. */
typedef struct {
    int socket; /* -1 if there is none */
    HostName host;
} Contact;

/* Listens on `address`, or on every interface if it is NULL. Port 0 takes a free one. */
Status net_listen(const char *address, int port, int *listener);
/* The next connection, or -1 if none is waiting. */
int net_accept(int listener);
/* Tries again until the name resolves and something listens there. */
Status net_connect(const char *host, int port, double deadline, int *socket);

/* Whether there is something to receive, or the connection has ended, by `deadline`. */
bool net_wait_readable(int socket, double deadline);
Status net_send(int socket, const void *data, int64_t bytes, double deadline);
Status net_receive(int socket, void *data, int64_t bytes, double deadline);

int net_port(int socket);
Address net_own_address(int socket);
Address net_peer_address(int socket);
/* True for "localhost" and numeric loopback addresses; no name is looked up. */
bool net_is_loopback(const char *host);

/* Closes a socket that is not -1 and sets it to -1. */
void net_close(int *socket);
