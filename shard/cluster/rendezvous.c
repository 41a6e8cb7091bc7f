#include "shard/cluster/rendezvous.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "shard/cluster/agent_store.h"
#include "shard/cluster/rendezvous_host.h"
#include "shard/cluster/signals.h"
#include "shard/cluster/wire.h"

static const double SIGNAL_POLL_SECONDS = 0.02;
/* A launcher's signal may end rank 0 a moment before it reaches this rank. */
static const double SIGNAL_LAG_SECONDS = 0.5;

typedef struct {
    Launch launch; /* its address is the store's until rank 0 has given its own */
    double timeout, next_notice;
} Guest;

/* One rank speaks for a host, where the launcher has said which. */
static void say_waiting(Guest *guest, const char *for_whom) {
    const Launch *launch = &guest->launch;
    if (clock_now() < guest->next_notice)
        return;
    guest->next_notice = clock_now() + NOTICE_PERIOD_SECONDS;
    if (launch->local_rank <= 0)
        log_info("rank %d on %s is waiting for %s", launch->rank, host_name().text, for_whom);
}

static Status reach_rank_0(Guest *guest, int *socket) {
    const Launch *launch = &guest->launch;
    for (double deadline = clock_now() + guest->timeout;;) {
        Status status =
            net_connect(launch->host, launch->port, fmin(deadline, guest->next_notice), socket);
        if (status == OK || clock_now() > deadline)
            return status;
        error_context(status, "rank 0");
        say_waiting(guest, error_message());
    }
}

static Status ask_store(Guest *guest) {
    Launch *launch = &guest->launch;
    double deadline = clock_now() + guest->timeout;
    char nonce[32], hello_key[64], reply_key[64], reply[STORE_VALUE_BYTES] = "";
    snprintf(nonce, sizeof nonce, "%016" PRIx64, launch_random_token());
    snprintf(hello_key, sizeof hello_key, HELLO_KEY, launch->rank);
    snprintf(reply_key, sizeof reply_key, REPLY_KEY, nonce);
    Status status;
    AgentStore store;
    TRY_OR_DONE(agent_store_open(launch->host, launch->port, deadline + 1, &store));
    for (int attempt = 1; !reply[0]; attempt++) {
        if (clock_now() > deadline)
            TRY_OR_DONE(fail(ERROR_TIMEOUT, "it did not come within --timeout"));
        say_waiting(guest, "rank 0 to come to torchrun's store");
        /* Each time, because a rank of another job may have written over it. */
        TRY_OR_DONE(agent_store_set(&store, hello_key, nonce));
        clock_sleep(attempt < 50 ? 0.002 * attempt : 0.1);
        TRY_OR_DONE(agent_store_get(&store, reply_key, reply));
    }
    char *end;
    launch->token = strtoull(reply, &end, 16);
    launch->port = (int)strtol(end, &end, 10);
    /* If rank 0 reached the store over loopback, it is wherever the store is. */
    if (launch->local_size == launch->size)
        snprintf(launch->host, sizeof launch->host, "127.0.0.1");
    else if (*end == ' ' && !net_is_loopback(end + 1))
        snprintf(launch->host, sizeof launch->host, "%s", end + 1);
done:
    agent_store_close(&store);
    return status;
}

static Status report_interruption(int socket) {
    Wire wire = {.socket = socket};
    wire_send(&wire,
              &(Header){.kind = MESSAGE_REPORT,
                        .status = ERROR_INTERRUPTED,
                        .bytes = (int64_t)strlen(error_message())},
              error_message());
    free(wire.out.data);
    return ERROR_INTERRUPTED;
}

static Status await_welcome(Guest *guest, int socket, double deadline, Welcome *welcome) {
    while (!net_wait_readable(socket, clock_now() + SIGNAL_POLL_SECONDS) &&
           clock_now() < deadline) {
        if (signals_check_start() != OK)
            return report_interruption(socket);
        say_waiting(guest, "the ranks that have not yet joined, which rank 0's log names");
    }
    return net_receive(socket, welcome, sizeof *welcome, deadline);
}

static Status greet(Guest *guest, Contact *contact, Welcome *welcome) {
    const Launch *launch = &guest->launch;
    if (launch->agent_store)
        TRY(ask_store(guest));
    TRY(reach_rank_0(guest, &contact->socket));
    signals_enter(STAGE_STARTING);
    /* Rank 0 began its wait before now, so its list of missing ranks comes before this deadline. */
    double deadline = clock_now() + guest->timeout + 2;
    Hello hello = {GREETING, launch->token, launch->rank, launch->size, host_name(), launch->mark};
    TRY(net_send(contact->socket, &hello, sizeof hello, deadline));
    TRY(await_welcome(guest, contact->socket, deadline, welcome));
    if (strncmp(welcome->greeting, "tessera ", 8) != 0)
        return fail(ERROR_INPUT, "another program answers at %s port %d; set another MASTER_PORT",
                    launch->host, launch->port);
    welcome->problem[sizeof welcome->problem - 1] = '\0';
    welcome->address.text[sizeof welcome->address.text - 1] = '\0';
    contact->host = welcome->host;
    contact->host.text[sizeof contact->host.text - 1] = '\0';
    Status status = (Status)welcome->status;
    if (status != OK)
        return fail(status == ERROR_INPUT || status == ERROR_INTERRUPTED ? status : ERROR_TIMEOUT,
                    "%s", welcome->problem);
    return OK;
}

static Status join(const Launch *launch, double timeout, Contact *contact, Welcome *welcome) {
    Guest guest = {*launch, timeout, clock_now() + NOTICE_SECONDS};
    Status status = greet(&guest, contact, welcome);
    if (status == ERROR_PEER) {
        clock_sleep(SIGNAL_LAG_SECONDS);
        TRY(signals_check_start());
    }
    if (status == ERROR_INTERRUPTED)
        return status;
    return error_context(status, "rank %d on %s, meeting rank 0", launch->rank, host_name().text);
}

/* Rank 0 keeps a socket for every rank, and Gloo one for every peer of every group. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

Status rendezvous_meet(const Launch *launch, double timeout, Membership *membership,
                       Contact **contacts) {
    int count = launch->rank == 0 ? launch->size : 1;
    Contact *met = NEW(Contact, count);
    for (int i = 0; i < count; i++)
        met[i] = (Contact){-1, host_name()};
    Welcome welcome = {.local_size = 1, .one_host = true, .address = {"127.0.0.1"}};
    Status status = OK;
    raise_descriptor_limit();
    if (launch->rank > 0)
        status = join(launch, timeout, met, &welcome);
    else if (launch->size > 1)
        status = rendezvous_host(launch, timeout, met, &welcome);
    else
        signals_enter(STAGE_STARTING);
    if (status != OK) {
        for (int i = 0; i < count; i++)
            net_close(&met[i].socket);
        free(met);
        return status;
    }
    *membership = (Membership){
        .rank = launch->rank,
        .size = launch->size,
        .local_rank = launch->local_rank >= 0 ? launch->local_rank : welcome.local_rank,
        .local_size = launch->local_size >= 0 ? launch->local_size : welcome.local_size,
        .one_host = welcome.one_host,
        .address = welcome.address,
    };
    *contacts = met;
    return OK;
}
