/* A bucket behind base/path and base/file, as base/remote.h describes it. */
#pragma once

#include "base/remote.h"

extern const RemoteStore bucket_store;

/* Whether this process has the object open for reading. It stands in for the shared lock that keeps
 * retention away from a file. */
bool bucket_is_being_read(const char *url);
