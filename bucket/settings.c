#include "bucket/settings.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "bucket/url.h"

#define KEYS_REMEDY                                                                                \
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put them in ~/.aws/credentials"

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static char *trim(char *text) {
    for (size_t end = strlen(text); end > 0 && isspace((unsigned char)text[end - 1]); end--)
        text[end - 1] = '\0';
    return text + strspn(text, " \t");
}

/* Adds the keys of one section. Those indented under "s3 =" are named s3.KEY. By hand, because inih
 * cuts lines shorter than a session token. */
static bool parse_section(char *text, const char *header, json_t *keys) {
    bool found = false, inside = false;
    const char *parent = NULL;
    size_t parent_indent = 0;
    for (char *line; (line = strsep(&text, "\n"));) {
        size_t indent = strspn(line, " \t");
        line = trim(line);
        char *equals = strchr(line, '=');
        if (*line == '[') {
            found |= inside = strncmp(line, header, strlen(header)) == 0;
            parent = NULL;
        } else if (inside && equals && !strchr("#;", *line)) {
            *equals = '\0';
            const char *name = trim(line), *value = trim(equals + 1);
            if (parent && indent > parent_indent) {
                json_object_set_new(keys, path_format("%s.%s", parent, name).text,
                                    json_text(value));
                continue;
            }
            parent = *value ? NULL : name;
            parent_indent = indent;
            if (*value)
                json_object_set_new(keys, name, json_text(value));
        }
    }
    return found;
}

static Path shared_file(const char *variable_name, const char *usual) {
    const char *path = variable(variable_name) ? variable(variable_name) : usual;
    return strncmp(path, "~/", 2) == 0 && variable("HOME") ? path_join(variable("HOME"), path + 2)
                                                           : path_format("%s", path);
}

static Status read_section(Path path, Path header, json_t *keys, bool *found) {
    char *text;
    int64_t bytes;
    if (!path_exists(path.text) || strcmp(path.text, "/dev/null") == 0)
        return OK;
    TRY(file_load(path.text, 16 * MIB, &text, &bytes));
    *found |= parse_section(text, header.text, keys);
    free(text);
    return OK;
}

static Status read_profile(json_t *keys) {
    const char *named =
        variable("AWS_PROFILE") ? variable("AWS_PROFILE") : variable("AWS_DEFAULT_PROFILE");
    const char *name = named ? named : "default";
    Path config = shared_file("AWS_CONFIG_FILE", "~/.aws/config"),
         credentials = shared_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
    bool found = false;
    if (strcmp(name, "default") == 0)
        TRY(read_section(config, path_format("[default]"), keys, &found));
    TRY(read_section(config, path_format("[profile %s]", name), keys, &found));
    TRY(read_section(credentials, path_format("[%s]", name), keys, &found));
    if (named && !found)
        return fail(ERROR_INPUT, "AWS_PROFILE is %s, which is in neither %s nor %s", name,
                    credentials.text, config.text);
    const char *services = json_string_value(json_object_get(keys, "services"));
    return services ? read_section(config, path_format("[services %s]", services), keys, &found)
                    : OK;
}

/* The first that is set of `names`, which ends with NULL: variables in capitals, and the profile's
 * keys. Without the newline that a Kubernetes Secret often ends with. */
static char *first_of(const json_t *keys, const char *const *names) {
    for (; *names; names++) {
        const char *value =
            isupper(**names) ? variable(*names) : json_string_value(json_object_get(keys, *names));
        if (value)
            return memory_format("%.*s", (int)strcspn(value, "\r\n"), value);
    }
    return NULL;
}

#define FIRST_OF(keys, ...) first_of((keys), (const char *const[]){__VA_ARGS__, NULL})

static Status refuse_source(const char *name) {
    return fail(ERROR_INPUT,
                "credentials from %s are not supported; " KEYS_REMEDY
                " ('aws configure export-credentials' prints them)",
                name);
}

/* In the order of AWS's own programs, so that a source that they would prefer is not passed over.
 */
static Status find_keys(const json_t *keys, BucketSettings *settings) {
    static const char *const roles[] = {"role_arn", "sso_session", "sso_start_url"};
    static const char *const containers[] = {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                                             "AWS_CONTAINER_CREDENTIALS_FULL_URI"};
    if (variable("AWS_ACCESS_KEY_ID")) {
        settings->key_id = FIRST_OF(keys, "AWS_ACCESS_KEY_ID");
        settings->secret = FIRST_OF(keys, "AWS_SECRET_ACCESS_KEY");
        settings->token = FIRST_OF(keys, "AWS_SESSION_TOKEN");
        return settings->secret
                   ? OK
                   : fail(ERROR_INPUT,
                          "AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not");
    }
    for (int i = 0; i < COUNT_OF(roles); i++)
        if (json_object_get(keys, roles[i]))
            return refuse_source(path_format("the profile's %s", roles[i]).text);
    if (variable("AWS_WEB_IDENTITY_TOKEN_FILE"))
        return refuse_source("AWS_WEB_IDENTITY_TOKEN_FILE");
    settings->key_id = FIRST_OF(keys, "aws_access_key_id");
    settings->secret = FIRST_OF(keys, "aws_secret_access_key");
    settings->token = FIRST_OF(keys, "aws_session_token");
    if (settings->key_id && settings->secret)
        return OK;
    if (json_object_get(keys, "credential_process"))
        return refuse_source("the profile's credential_process");
    for (int i = 0; i < COUNT_OF(containers); i++)
        if (variable(containers[i]))
            return refuse_source(containers[i]);
    return fail(ERROR_INPUT,
                "there are no credentials, and an instance's role is not looked up; " KEYS_REMEDY
                ". For a store other than AWS's, also set AWS_ENDPOINT_URL");
}

static Status find_endpoint(const json_t *keys, BucketSettings *settings) {
    char *style = FIRST_OF(keys, "s3.addressing_style");
    settings->virtual_hosts = style && strcmp(style, "virtual") == 0;
    settings->path_style = style && strcmp(style, "path") == 0;
    free(style);
    char *endpoint = settings->endpoint = FIRST_OF(keys, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL",
                                                   "s3.endpoint_url", "endpoint_url");
    if (!endpoint)
        return OK;
    while (path_has_suffix(endpoint, "/"))
        endpoint[strlen(endpoint) - 1] = '\0';
    bool is_http = strncmp(endpoint, "http://", 7) == 0 || strncmp(endpoint, "https://", 8) == 0;
    return is_http && !strpbrk(endpoint, "@?# ")
               ? OK
               : fail(ERROR_INPUT, "AWS_ENDPOINT_URL, or the profile's endpoint_url, must have the "
                                   "form https://HOST[:PORT] or http://HOST[:PORT]");
}

static Status find_attempts(const json_t *keys, BucketSettings *settings) {
    char *text = FIRST_OF(keys, "AWS_MAX_ATTEMPTS", "max_attempts"), *end;
    if (!text)
        return OK;
    long count = strtol(text, &end, 10);
    Status status = *end || count < 1
                        ? fail(ERROR_INPUT, "AWS_MAX_ATTEMPTS is '%s', not a count from 1", text)
                        : OK;
    settings->max_attempts = (int)min64(count, INT_MAX);
    free(text);
    return status;
}

Status bucket_settings_read(BucketSettings *settings) {
    *settings = (BucketSettings){0};
    json_t *keys = json_object();
    Status status;
    TRY_OR_DONE(read_profile(keys));
    TRY_OR_DONE(find_keys(keys, settings));
    TRY_OR_DONE(find_endpoint(keys, settings));
    TRY_OR_DONE(find_attempts(keys, settings));
    settings->ca_bundle = FIRST_OF(keys, "AWS_CA_BUNDLE", "ca_bundle");
    settings->region = FIRST_OF(keys, "AWS_REGION", "AWS_DEFAULT_REGION", "region");
    if (settings->region && !bucket_is_plain_name(settings->region))
        status = fail(ERROR_INPUT, "AWS_REGION is '%s', which is no region", settings->region);
done:
    json_decref(keys);
    return status;
}

void bucket_settings_free(BucketSettings *settings) {
    free(settings->key_id);
    free(settings->secret);
    free(settings->token);
    free(settings->endpoint);
    free(settings->region);
    free(settings->ca_bundle);
    *settings = (BucketSettings){0};
}
