/* An object written from start to end in bounded memory, which appears whole or not at all. A small
 * one takes one request. A larger one is a multipart upload, whose parts go up on threads of their
 * own while the next is filled. If the server forgets them, as some do in a restart, the failure is
 * ERROR_UPLOAD_LOST. */
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef struct Upload Upload;

Upload *upload_open(const char *url);
/* Before the first append: sizes the parts for an object of up to `bytes`, since S3 takes only
 * 10,000. Without it they serve for 78 GiB. */
void upload_expect(Upload *upload, int64_t bytes);
Status upload_append(Upload *upload, const void *data, int64_t bytes);
Status upload_finish(Upload *upload);
/* Aborts an upload that was not finished. Takes NULL. */
void upload_close(Upload *upload);

/* The memory that an upload of up to `bytes` takes. */
int64_t upload_memory(int64_t bytes);

/* Aborts the object's unfinished uploads, which are stored and billed but in no listing. It asks
 * for one key, since MinIO finds none by a prefix. What it cannot abort is left to the bucket's
 * lifecycle rules. */
void upload_abort_abandoned(const char *url);
