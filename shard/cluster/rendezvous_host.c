#include "shard/cluster/rendezvous_host.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "shard/cluster/agent_store.h"
#include "shard/cluster/signals.h"
#include "shard/cluster/wire.h"

/* Callers beyond the job's size that may stay silent before the oldest is dropped. */
enum { SPARE_CALLERS = 64 };
/* So that a large job on the wrong port does not flood the log. */
enum { LOGGED_STRANGERS = 4 };

/* A connection that has not yet said who it is. */
typedef struct {
    int socket;
    size_t received;
    Hello hello;
} Caller;

typedef struct {
    const Launch *launch;
    Contact *contacts;
    int listener, missing, strangers;
    uint64_t token;
    AgentStore store;
    uint64_t *answered; /* [size]: the last random number answered in the store */
    Caller *callers;
    struct pollfd *polled; /* the callers, the ranks and the listener */
    int capacity, next_caller;
} Meeting;

static Status open_meeting(Meeting *meeting, double deadline) {
    const Launch *launch = meeting->launch;
    if (meeting->listener >= 0)
        return OK;
    if (launch->agent_store) {
        meeting->token = launch_random_token();
        TRY(agent_store_open(launch->host, launch->port, deadline + 1, &meeting->store));
        return net_listen(launch->local_size == launch->size ? "127.0.0.1" : NULL, 0,
                          &meeting->listener);
    }
    const char *address = net_is_loopback(launch->host) ? launch->host : NULL;
    return error_context(net_listen(address, launch->port, &meeting->listener),
                         "MASTER_PORT must be free on the host of rank 0");
}

static Status answer_store(Meeting *meeting) {
    char key[64], nonce[STORE_VALUE_BYTES], reply[STORE_VALUE_BYTES];
    snprintf(reply, sizeof reply, "%" PRIx64 " %d %s", meeting->token, net_port(meeting->listener),
             net_own_address(meeting->store.socket).text);
    for (int rank = 1; rank < meeting->launch->size; rank++) {
        if (meeting->contacts[rank].socket >= 0)
            continue;
        snprintf(key, sizeof key, HELLO_KEY, rank);
        TRY(agent_store_get(&meeting->store, key, nonce));
        if (!nonce[0] || strtoull(nonce, NULL, 16) == meeting->answered[rank])
            continue;
        meeting->answered[rank] = strtoull(nonce, NULL, 16);
        snprintf(key, sizeof key, REPLY_KEY, nonce);
        TRY(agent_store_set(&meeting->store, key, reply));
    }
    return OK;
}

static void send_problem(int socket, Status status) {
    Welcome welcome = {.greeting = GREETING, .status = (int32_t)status};
    snprintf(welcome.problem, sizeof welcome.problem, "%.511s", error_message());
    (void)send(socket, &welcome, sizeof welcome, MSG_NOSIGNAL);
}

static bool has_left(int socket) {
    char byte;
    ssize_t got = recv(socket, &byte, 1, MSG_PEEK);
    return got == 0 || (got < 0 && errno != EAGAIN);
}

static Status refuse_stranger(const char *difference) {
    return fail(ERROR_INPUT,
                "that port belongs to another job, with another %s; give each job a MASTER_PORT "
                "of its own",
                difference);
}

static bool has_same_folder(const JobMark *own, const JobMark *other) {
    Path folder = path_format("%.*s", (int)sizeof other->folder, other->folder);
    if (!own->folder[0] || !folder.text[0])
        return other->folder_as_typed == own->folder_as_typed;
    return path_is_same(own->folder, folder.text) ||
           (other->folder_as_typed == own->folder_as_typed && (other->flags == own->flags));
}

static Status check_hello(Meeting *meeting, const Hello *hello) {
    const JobMark *own = &meeting->launch->mark;
    int size = meeting->launch->size;
    if (strncmp(hello->greeting, GREETING, sizeof hello->greeting) != 0)
        return fail(ERROR_INPUT, "it runs " GREETING "; use one build on every host");
    if (hello->token != meeting->token)
        return refuse_stranger("job id");
    if (hello->mark.command != own->command)
        return refuse_stranger("command");
    if (!has_same_folder(own, &hello->mark))
        return refuse_stranger("--out");
    if (hello->size != size || hello->rank < 1 || hello->rank >= size)
        return fail(ERROR_INPUT, "it has a job of %d ranks, and this rank one of %d", size,
                    hello->size);
    Contact *contact = &meeting->contacts[hello->rank];
    if (contact->socket >= 0 && !has_left(contact->socket))
        return fail(ERROR_INPUT, "rank %d has already joined from %s", hello->rank,
                    contact->host.text);
    return OK;
}

static void hear(Meeting *meeting, Caller *caller) {
    Hello *hello = &caller->hello;
    ssize_t got =
        recv(caller->socket, (char *)hello + caller->received, sizeof *hello - caller->received, 0);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
        net_close(&caller->socket);
    if (got <= 0 || (caller->received += (size_t)got) < sizeof *hello)
        return;
    if (check_hello(meeting, hello) != OK) {
        if (strncmp(hello->greeting, "tessera ", 8) == 0 && meeting->strangers++ < LOGGED_STRANGERS)
            log_warning("a rank from %s was turned away, and told: %s",
                        net_peer_address(caller->socket).text, error_message());
        send_problem(caller->socket, ERROR_INPUT);
        net_close(&caller->socket);
        return;
    }
    Contact *contact = &meeting->contacts[hello->rank];
    meeting->missing -= contact->socket < 0;
    net_close(&contact->socket);
    hello->host.text[sizeof hello->host.text - 1] = '\0';
    *contact = (Contact){caller->socket, hello->host};
    caller->socket = -1;
}

/* A rank that has joined speaks only to report a signal. One that has left may come again. */
static Status hear_member(Meeting *meeting, int rank) {
    Contact *contact = &meeting->contacts[rank];
    Header header;
    if (net_receive(contact->socket, &header, sizeof header, clock_now() + 1) == OK &&
        header.status == ERROR_INTERRUPTED)
        return fail(ERROR_INTERRUPTED,
                    "rank %d on %s was interrupted by a signal while the ranks met; the same "
                    "command carries on",
                    rank, contact->host.text);
    net_close(&contact->socket);
    meeting->missing++;
    return OK;
}

static void take_calls(Meeting *meeting) {
    for (int taken = 0, socket;
         taken < SPARE_CALLERS && (socket = net_accept(meeting->listener)) >= 0; taken++) {
        Caller *caller = &meeting->callers[meeting->next_caller];
        meeting->next_caller = (meeting->next_caller + 1) % meeting->capacity;
        net_close(&caller->socket);
        *caller = (Caller){.socket = socket};
    }
}

static Status serve(Meeting *meeting) {
    int capacity = meeting->capacity, size = meeting->launch->size;
    assert(capacity > 0);
    struct pollfd *callers = meeting->polled, *members = callers + capacity;
    for (int i = 0; i < capacity; i++)
        callers[i] = (struct pollfd){meeting->callers[i].socket, POLLIN, 0};
    for (int rank = 0; rank < size; rank++)
        members[rank] = (struct pollfd){meeting->contacts[rank].socket, POLLIN, 0};
    members[size] = (struct pollfd){meeting->listener, POLLIN, 0};
    if (poll(meeting->polled, (nfds_t)capacity + (nfds_t)size + 1, 10) <= 0)
        return OK;
    for (int rank = 1; rank < size; rank++)
        if (members[rank].revents)
            TRY(hear_member(meeting, rank));
    for (int i = 0; i < capacity; i++)
        if (callers[i].revents)
            hear(meeting, &meeting->callers[i]);
    take_calls(meeting);
    return OK;
}

typedef struct {
    char text[320];
} RankList;

static RankList list_missing(const Meeting *meeting) {
    RankList list = {""};
    int size = meeting->launch->size;
    for (int first = 1, last; first < size; first = last + 1) {
        last = first;
        if (meeting->contacts[first].socket >= 0)
            continue;
        while (last + 1 < size && meeting->contacts[last + 1].socket < 0)
            last++;
        size_t used = strlen(list.text);
        snprintf(list.text + used, sizeof list.text - used, last > first ? "%s%d-%d" : "%s%d",
                 used ? ", " : "", first, last);
    }
    return list;
}

static Status wait_for_all(Meeting *meeting, double timeout) {
    const Launch *launch = meeting->launch;
    double began = clock_now(), next_notice = began + NOTICE_SECONDS;
    while (meeting->missing > 0) {
        TRY(signals_check_start());
        if (clock_now() > began + timeout)
            return fail(ERROR_TIMEOUT,
                        "%d of %d ranks did not join within %g s; missing: %s. Check that they "
                        "started and can reach %s port %d",
                        meeting->missing, launch->size, timeout, list_missing(meeting).text,
                        launch->host, launch->port);
        if (clock_now() > next_notice) {
            next_notice = clock_now() + NOTICE_PERIOD_SECONDS;
            log_info("waiting for rank%s %s of %d to join at %s port %d, for up to %s",
                     meeting->missing == 1 ? "" : "s", list_missing(meeting).text, launch->size,
                     launch->host, launch->port, figure_seconds(timeout).text);
        }
        if (launch->agent_store)
            TRY(answer_store(meeting));
        TRY(serve(meeting));
    }
    return OK;
}

/* Also those whose Hello has not been read yet. */
static void dismiss_all(Meeting *meeting, Status status) {
    take_calls(meeting);
    for (int i = 0; i < meeting->capacity; i++)
        if (meeting->callers[i].socket >= 0)
            send_problem(meeting->callers[i].socket, status);
    for (int rank = 1; rank < meeting->launch->size; rank++)
        if (meeting->contacts[rank].socket >= 0)
            send_problem(meeting->contacts[rank].socket, status);
}

static bool is_remote(int socket) {
    Address peer = net_peer_address(socket);
    return !net_is_loopback(peer.text) && strcmp(peer.text, net_own_address(socket).text) != 0;
}

/* Ranks on this host may have come over loopback, so they are told the address that others used. */
static Status welcome_all(const Meeting *meeting, Welcome *own) {
    const Contact *contacts = meeting->contacts;
    int size = meeting->launch->size;
    Welcome common = {GREETING, .one_host = true, .address = {"127.0.0.1"}, .host = host_name()};
    for (int rank = 1; rank < size && common.one_host; rank++)
        if (is_remote(contacts[rank].socket)) {
            common.one_host = false;
            common.address = net_own_address(contacts[rank].socket);
        }
    for (int rank = 0; rank < size; rank++) {
        Welcome welcome = common;
        for (int other = 0; other < size; other++)
            if (strcmp(contacts[other].host.text, contacts[rank].host.text) == 0) {
                welcome.local_size++;
                welcome.local_rank += other < rank;
            }
        if (rank == 0) {
            *own = welcome;
            continue;
        }
        if (is_remote(contacts[rank].socket))
            welcome.address = net_peer_address(contacts[rank].socket);
        TRY(error_context(
            net_send(contacts[rank].socket, &welcome, sizeof welcome, clock_now() + 5),
            "rank %d on %s left while the ranks met", rank, contacts[rank].host.text));
    }
    return OK;
}

Status rendezvous_host(const Launch *launch, double timeout, Contact *contacts, Welcome *welcome) {
    int capacity = launch->size + SPARE_CALLERS;
    Meeting meeting = {.launch = launch,
                       .contacts = contacts,
                       .listener = launch->listener,
                       .missing = launch->size - 1,
                       .token = launch->token,
                       .store.socket = -1,
                       .answered = NEW(uint64_t, launch->size),
                       .callers = NEW(Caller, capacity),
                       .polled = NEW(struct pollfd, capacity + launch->size + 1),
                       .capacity = capacity};
    for (int i = 0; i < capacity; i++)
        meeting.callers[i].socket = -1;

    Status status;
    TRY_OR_DONE(open_meeting(&meeting, clock_now() + timeout));
    signals_enter(STAGE_STARTING);
    status = wait_for_all(&meeting, timeout);
    if (status == OK)
        status = welcome_all(&meeting, welcome);
    else
        dismiss_all(&meeting, status);
done:
    for (int i = 0; i < capacity; i++)
        net_close(&meeting.callers[i].socket);
    net_close(&meeting.listener);
    agent_store_close(&meeting.store);
    free(meeting.answered);
    free(meeting.callers);
    free(meeting.polled);
    return status;
}
