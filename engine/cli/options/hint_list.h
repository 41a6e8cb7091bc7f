/* The hints for the keys of one --config, as one message. Keys that share a hint are named
 * together. */
#pragma once

#include "base/error.h"

/* Zeroed, it is empty. */
typedef struct {
    struct Hint *items;
    int count;
} HintList;

/* `hint` must outlive the list. */
void hint_list_add(HintList *hints, const char *key, const char *hint);
Status hint_list_refuse(const HintList *hints);
void hint_list_free(HintList *hints);
