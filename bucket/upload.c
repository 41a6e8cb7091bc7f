#include "bucket/upload.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "bucket/object.h"
#include "bucket/url.h"
#include "bucket/xml.h"

/* All parts but the last have one size, which some stores insist on. */
#define LEAST_PART_BYTES (8 * MIB)
#define CONNECTION_BYTES MIB
enum { MAX_PARTS = 10000, PARTS_IN_MEMORY = 4 };

typedef struct {
    const Upload *upload;
    char *data;
    int64_t bytes;
    int number; /* from 1; 0 unless it has been sent off */
    pthread_t thread;
    HeaderValue etag;
    Failure failure;
} Part;

struct Upload {
    Path url;
    Path id;         /* escaped; empty unless a multipart upload is open */
    char writer[17]; /* tells this upload's object from an earlier one of that key */
    int64_t part_bytes;
    Part parts[PARTS_IN_MEMORY];
    int sent;
    Names etags; /* of the parts that have arrived, in order */
};

static int64_t part_bytes_for(int64_t bytes) {
    return max64(LEAST_PART_BYTES, round_up(divide_up(bytes, MAX_PARTS - 1), MIB));
}

int64_t upload_memory(int64_t bytes) {
    int64_t part = part_bytes_for(bytes);
    return min64(PARTS_IN_MEMORY, bytes / part + 1) * (part + CONNECTION_BYTES);
}

Upload *upload_open(const char *url) {
    Upload *upload = NEW(Upload, 1);
    upload->url = path_absolute(url);
    upload->part_bytes = LEAST_PART_BYTES;
    return upload;
}

void upload_expect(Upload *upload, int64_t bytes) {
    upload->part_bytes = part_bytes_for(bytes);
}

static Status begin(Upload *upload) {
    unsigned long long random;
    if (getentropy(&random, sizeof random) != 0)
        return fail_errno(ERROR_SYSTEM, "no random numbers");
    snprintf(upload->writer, sizeof upload->writer, "%016llx", random);
    Path header = path_format(WRITER_HEADER ": %s", upload->writer);
    Reply reply;
    TRY(request_send(&(Request){"POST", upload->url.text, "uploads=", .headers = {header.text},
                                .answer = "InitiateMultipartUploadResult"},
                     &reply));
    upload->id = bucket_escape_value(xml_text(reply.xml, "UploadId"));
    json_decref(reply.xml);
    return *upload->id.text ? OK : fail(ERROR_SYSTEM, "the server gave the upload no id");
}

static Status send_to_upload(const Request *request, Reply *reply) {
    Status status = request_send(request, reply);
    bool is_lost = reply->status == HTTP_NOT_FOUND || strcmp(reply->code.text, "InvalidPart") == 0;
    return status != OK && is_lost ? ERROR_UPLOAD_LOST : status;
}

static void *send_part(void *argument) {
    Part *part = argument;
    const Upload *upload = part->upload;
    Path query = path_format("partNumber=%d&uploadId=%s", part->number, upload->id.text);
    Reply reply;
    failure_keep(&part->failure,
                 send_to_upload(&(Request){"PUT", upload->url.text, query.text, .body = part->data,
                                           .body_bytes = part->bytes},
                                &reply));
    part->etag = reply.etag;
    return NULL;
}

static Status collect(Upload *upload, Part *part) {
    if (part->number) {
        pthread_join(part->thread, NULL);
        names_add(&upload->etags, part->etag.text);
        part->bytes = part->number = 0;
    }
    return failure_raise(&part->failure);
}

static Part *filling(Upload *upload) {
    return &upload->parts[upload->sent % PARTS_IN_MEMORY];
}

/* Sends the part that is being filled, and waits until the oldest is free to be the next. */
static Status send_off(Upload *upload) {
    if (upload->sent == MAX_PARTS)
        return fail(ERROR_SYSTEM, "it has more than %d parts", MAX_PARTS);
    if (upload->sent == 0)
        TRY(begin(upload));
    Part *part = filling(upload);
    part->upload = upload;
    part->number = upload->sent + 1;
    if (pthread_create(&part->thread, NULL, send_part, part) != 0) {
        part->number = 0;
        return fail(ERROR_SYSTEM, "cannot start a thread");
    }
    upload->sent++;
    return collect(upload, filling(upload));
}

Status upload_append(Upload *upload, const void *data, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        if (filling(upload)->bytes == upload->part_bytes)
            TRY(error_context(send_off(upload), "cannot write %s", upload->url.text));
        Part *part = filling(upload);
        int64_t count = min64(bytes - done, upload->part_bytes - part->bytes);
        if (!part->data)
            part->data = memory_resize(NULL, upload->part_bytes, 1);
        memcpy(part->data + part->bytes, (const char *)data + done, (size_t)count);
        part->bytes += count;
        done += count;
    }
    return OK;
}

static Status collect_all(Upload *upload) {
    Failure failure = {0};
    for (int i = 0; i < PARTS_IN_MEMORY; i++)
        failure_keep(&failure,
                     collect(upload, &upload->parts[(upload->sent + i) % PARTS_IN_MEMORY]));
    return failure_raise(&failure);
}

/* If a try succeeded but its reply was lost, the next finds no such upload. */
static Status complete(const Upload *upload) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream)
        return fail_errno(ERROR_SYSTEM, "cannot list the parts");
    fputs("<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">", stream);
    for (int i = 0; i < upload->etags.count; i++)
        fprintf(stream, "<Part><PartNumber>%d</PartNumber><ETag>%s</ETag></Part>", i + 1,
                upload->etags.items[i]);
    fputs("</CompleteMultipartUpload>", stream);
    fclose(stream);
    Path query = path_format("uploadId=%s", upload->id.text);
    Reply reply;
    Failure failure = {0};
    failure_keep(&failure, send_to_upload(&(Request){"POST", upload->url.text, query.text,
                                                     .headers = {"content-type: application/xml"},
                                                     .body = text, .body_bytes = (int64_t)bytes,
                                                     .answer = "CompleteMultipartUploadResult",
                                                     .is_slow = true},
                                          &reply));
    json_decref(reply.xml);
    free(text);
    ObjectInfo info;
    if (reply.status == HTTP_NOT_FOUND && object_find(upload->url.text, &info) == OK &&
        strcmp(info.writer.text, upload->writer) == 0)
        return OK;
    return failure_raise(&failure);
}

Status upload_finish(Upload *upload) {
    if (upload->sent == 0)
        return object_put(upload->url.text, filling(upload)->data, filling(upload)->bytes);
    Status status;
    TRY_OR_DONE(send_off(upload));
    TRY_OR_DONE(collect_all(upload));
    TRY_OR_DONE(complete(upload));
    *upload->id.text = '\0';
    /* A request to begin whose reply was lost leaves one, as does a writer that was killed. */
    upload_abort_abandoned(upload->url.text);
done:
    return error_context(status, "cannot write %s", upload->url.text);
}

static void abort_upload(const char *url, const char *id) {
    (void)request_send(
        &(Request){"DELETE", url, path_format("uploadId=%s", id).text, .is_brief = true},
        &(Reply){0});
}

void upload_close(Upload *upload) {
    if (!upload)
        return;
    Failure cause = {0}; /* the message that the caller is about to return */
    failure_keep(&cause, ERROR_SYSTEM);
    (void)collect_all(upload);
    if (*upload->id.text)
        abort_upload(upload->url.text, upload->id.text);
    (void)failure_raise(&cause);
    for (int i = 0; i < PARTS_IN_MEMORY; i++)
        free(upload->parts[i].data);
    names_free(&upload->etags);
    free(upload);
}

void upload_abort_abandoned(const char *url) {
    Path key = bucket_key(url), bucket = path_format(URL_SCHEME "%s", bucket_name(url).text);
    Path query = path_format("prefix=%s&uploads=", bucket_escape_value(key.text).text);
    Reply reply;
    if (request_send(&(Request){"GET", bucket.text, query.text,
                                .answer = "ListMultipartUploadsResult", .is_optional = true,
                                .is_brief = true},
                     &reply) != OK)
        return;
    const json_t *uploads = json_object_get(reply.xml, "Upload");
    for (size_t i = 0; i < json_array_size(uploads); i++) {
        const json_t *entry = json_array_get(uploads, i);
        if (strcmp(xml_text(entry, "Key"), key.text) == 0)
            abort_upload(bucket_url_of(url, key.text).text,
                         bucket_escape_value(xml_text(entry, "UploadId")).text);
    }
    json_decref(reply.xml);
}
