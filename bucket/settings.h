/* Where the store is and who we are to it: the AWS_* variables, then the profile in AWS's shared
 * credentials and config files. Only keys are taken. No instance's or container's metadata service
 * is ever asked, and the other sources of credentials are refused by name. */
#pragma once

#include "base/error.h"

#define DEFAULT_REGION "us-east-1"

typedef struct {
    char *key_id, *secret;
    char *token, *endpoint, *region, *ca_bundle; /* NULL where not set */
    bool virtual_hosts, path_style;              /* the profile's addressing_style, if it has one */
    int max_attempts;                            /* 0 where not set */
} BucketSettings;

/* Reads them afresh, so that keys that are renewed in the files are followed. Free them even if
 * this fails. No message holds a secret. */
Status bucket_settings_read(BucketSettings *settings);
void bucket_settings_free(BucketSettings *settings);
