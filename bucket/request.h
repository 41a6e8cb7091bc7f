/* A request to S3 that is tried again while its failure may pass: a lost or stalled connection, a
 * 5xx, throttling, a body that arrived damaged, or an error inside a 200 reply. The waits double,
 * with jitter, up to 20 s. Tries go on for a minute, or AWS_MAX_ATTEMPTS times. */
#pragma once

#include "bucket/exchange.h"

enum { HTTP_FORBIDDEN = 403, HTTP_NOT_FOUND = 404 };

/* Anything but success is ERROR_SYSTEM, with the last try in `reply` and a message that has no URL.
 * Only a request with an `answer` that succeeded leaves `xml`, which is that element, to release.
 */
Status request_send(const Request *request, Reply *reply);

/* Whether the failure was the server's word that this key has no object, or a 404 with no `code`.
 */
bool request_found_nothing(const Reply *reply);
/* Whether the failure was one that the same request would meet again. */
bool request_was_refused(const Reply *reply);

/* From now on no request is tried again, or waited for long, once `stops` says so. NULL takes that
 * back, and returns when no thread is still in the function. */
void request_stop_when(bool (*stops)(void *context), void *context);
