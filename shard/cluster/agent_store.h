/* A client for the key-value store that torchrun's agent serves on MASTER_PORT. Every call ends by
 * the store's deadline. */
#pragma once

#include "base/error.h"

enum { STORE_VALUE_BYTES = 256 };

typedef struct {
    int socket;
    double deadline;
} AgentStore;

Status agent_store_open(const char *host, int port, double deadline, AgentStore *store);
void agent_store_close(AgentStore *store);

Status agent_store_set(const AgentStore *store, const char *key, const char *value);
/* Gives "" for a key that is not set. */
Status agent_store_get(const AgentStore *store, const char *key, char value[STORE_VALUE_BYTES]);
