#include "data/chat/jinja/values/strings.h"

#include <unicode/stringoptions.h>
#include <unicode/ucasemap.h>

#include "base/unicode.h"

bool string_is_space(int32_t code) {
    return code < 0x80 ? (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ')
                       : unicode_is_white_space(code);
}

int64_t string_length(Heap *heap, const String *string, int64_t bytes) {
    int64_t length = ascii_end(string->data, 0, bytes);
    for (int64_t at = length; at < bytes; at++)
        length += !utf8_continues(string->data[at]);
    heap_spend(heap, bytes / BYTES_PER_STEP);
    return length;
}

int64_t string_offset(Heap *heap, const String *string, int64_t index) {
    int64_t at = 0;
    for (; index > 0 && at < string->bytes; index--)
        utf8_next(string->data, &at);
    heap_spend(heap, at / BYTES_PER_STEP);
    return at;
}

int64_t string_find(Heap *heap, const String *string, const String *part, int64_t start) {
    const char *found = memmem(string->data + start, (size_t)(string->bytes - start), part->data,
                               (size_t)part->bytes);
    int64_t end = found ? found - string->data + part->bytes : string->bytes;
    return heap_spend(heap, 1 + (end - start) / BYTES_PER_STEP) && found ? found - string->data
                                                                         : -1;
}

int64_t string_find_last(Heap *heap, const String *string, const String *part, int64_t end) {
    if (part->bytes == 0)
        return end;
    for (int64_t at = end - part->bytes; at >= 0; at--) {
        bool begins = string->data[at] == part->data[0];
        if ((begins || at % BYTES_PER_STEP == 0) &&
            !heap_spend(heap, 1 + begins * part->bytes / BYTES_PER_STEP))
            break;
        if (begins && memcmp(string->data + at, part->data, (size_t)part->bytes) == 0)
            return at;
    }
    return -1;
}

static bool is_among(Heap *heap, int32_t code, const String *characters) {
    if (!characters)
        return string_is_space(code) && heap_spend(heap, 1);
    Character own = character_of(code);
    return string_find(heap, characters, &(String){.data = own.text, .bytes = own.bytes}, 0) >= 0;
}

Object string_strip(Heap *heap, Object string, const String *characters, Sides sides) {
    const char *data = string.string->data;
    int64_t start = 0, end = string.string->bytes;
    for (int64_t at = 0;
         sides & SIDE_LEFT && start < end && is_among(heap, utf8_next(data, &at), characters);)
        start = at;
    for (int64_t at = end;
         sides & SIDE_RIGHT && start < end && is_among(heap, utf8_previous(data, &at), characters);)
        end = at;
    return string_part(heap, string, start, end);
}

Object string_replace(Heap *heap, Object string, const String *old, Object with, int64_t count) {
    const String *own = string.string;
    bool is_literal = with.string->span_count == 0 && with.origin == ORIGIN_TEMPLATE;
    Builder builder = {.heap = heap};
    int64_t done = 0;
    for (int64_t from = 0, at; count != 0 && (at = string_find(heap, own, old, from)) >= 0;) {
        builder_add_part(&builder, string, done, at);
        if (is_literal)
            with.origin = string_run(string, at).origin;
        builder_add_string(&builder, with);
        from = done = at + old->bytes;
        count -= count > 0;
        if (old->bytes == 0 && from == own->bytes)
            break;
        if (old->bytes == 0)
            utf8_next(own->data, &from);
    }
    string.safe = false;
    if (!builder.data)
        return string;
    builder_add_part(&builder, string, done, own->bytes);
    return builder_finish(&builder);
}

/* Passes characters that are white space, or that are not, towards the other side. */
static int64_t pass(const String *string, int64_t at, Sides from, bool spaces) {
    for (int64_t next = at; from == SIDE_LEFT ? at < string->bytes : at > 0; at = next)
        if (string_is_space(from == SIDE_LEFT ? utf8_next(string->data, &next)
                                              : utf8_previous(string->data, &next)) != spaces)
            break;
    return at;
}

Object string_split(Heap *heap, Object string, const String *separator, int64_t count, Sides from) {
    const String *own = string.string;
    Object parts = object_container(heap, KIND_LIST);
    bool forward = from == SIDE_LEFT;
    int64_t at = forward ? 0 : own->bytes, last = own->bytes - at;
    for (heap_spend(heap, own->bytes / BYTES_PER_STEP); heap_spend(heap, 1); count -= count > 0) {
        if (!separator && (at = pass(own, at, from, true)) == last)
            break;
        int64_t cut = count == 0   ? -1
                      : !separator ? pass(own, at, from, false)
                      : forward    ? string_find(heap, own, separator, at)
                                   : string_find_last(heap, own, separator, at);
        int64_t width = separator ? separator->bytes : 0;
        list_add(heap, parts.list,
                 forward ? string_part(heap, string, at, cut < 0 ? last : cut)
                         : string_part(heap, string, cut < 0 ? last : cut + width, at));
        if (cut < 0)
            break;
        at = forward ? cut + width : cut;
    }
    Object *items = parts.list->items;
    for (int64_t i = 0, j = parts.list->count - 1; !forward && i < j; i++, j--) {
        Object item = items[i];
        items[i] = items[j];
        items[j] = item;
    }
    return parts;
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

Object string_lines(Heap *heap, Object string, bool keeps_ends) {
    const String *own = string.string;
    Object lines = object_container(heap, KIND_LIST);
    int64_t start = 0;
    heap_spend(heap, own->bytes / BYTES_PER_STEP);
    for (int64_t at = 0; at < own->bytes && !heap->trouble;) {
        int64_t end = at;
        int32_t code = utf8_next(own->data, &at);
        if (!ends_line(code))
            continue;
        at += code == '\r' && at < own->bytes && own->data[at] == '\n';
        list_add(heap, lines.list, string_part(heap, string, start, keeps_ends ? at : end));
        start = at;
    }
    if (start < own->bytes)
        list_add(heap, lines.list, string_part(heap, string, start, own->bytes));
    return lines;
}

static String map_ascii(Heap *heap, const char *data, int64_t bytes, Case wanted) {
    char *mapped = heap_copy(heap, data, bytes);
    for (int64_t i = 0; i < bytes; i++) {
        char first = wanted == CASE_UPPER || (wanted == CASE_CAPITAL && i == 0) ? 'a' : 'A';
        if (mapped[i] >= first && mapped[i] < first + 26)
            mapped[i] ^= 'a' ^ 'A';
    }
    return (String){.data = mapped, .bytes = bytes};
}

/* No character's mapping has more than three times its bytes. */
static String map_case(Heap *heap, const char *data, int64_t bytes, Case wanted) {
    if (ascii_end(data, 0, bytes) == bytes)
        return map_ascii(heap, data, bytes, wanted);
    if (!heap_affords(heap, bytes < INT32_MAX / 3 ? bytes : INT64_MAX, 3))
        return (String){.data = ""};
    UErrorCode error = U_ZERO_ERROR;
    UCaseMap *map =
        ucasemap_open("", U_TITLECASE_WHOLE_STRING | U_TITLECASE_NO_BREAK_ADJUSTMENT, &error);
    int32_t room = 3 * (int32_t)bytes, length = (int32_t)bytes;
    char *mapped = heap_take(heap, room);
    length = wanted == CASE_LOWER   ? ucasemap_utf8ToLower(map, mapped, room, data, length, &error)
             : wanted == CASE_UPPER ? ucasemap_utf8ToUpper(map, mapped, room, data, length, &error)
                                    : ucasemap_utf8ToTitle(map, mapped, room, data, length, &error);
    ucasemap_close(map);
    if (U_FAILURE(error))
        heap_stop(heap, "ICU cannot change the case of a text");
    return (String){.data = mapped, .bytes = U_FAILURE(error) ? 0 : length};
}

/* The runs, one by one, give the origins. The whole gives the bytes, since a Greek sigma depends on
 * its neighbours; its forms are equally long. */
Object string_in_case(Heap *heap, Object string, Case wanted) {
    const String *own = string.string;
    String *whole = HEAP_NEW(heap, String, 1);
    *whole = map_case(heap, own->data, own->bytes, wanted);
    Builder runs = {.heap = heap};
    for (int64_t at = 0; own->span_count > 0 && at < own->bytes && heap_spend(heap, 1);) {
        Span run = string_run(string, at);
        String mapped = map_case(heap, own->data + at, run.end - at,
                                 at > 0 && wanted == CASE_CAPITAL ? CASE_LOWER : wanted);
        builder_add(&runs, mapped.data, mapped.bytes, run.origin);
        at = run.end;
    }
    if (runs.bytes == whole->bytes) {
        whole->spans = runs.spans;
        whole->span_count = runs.span_count;
    }
    string.string = whole;
    return string;
}

static const char *escape_html(int32_t code, char room[16]) {
    (void)room;
    return code == '&'    ? "&amp;"
           : code == '<'  ? "&lt;"
           : code == '>'  ? "&gt;"
           : code == '"'  ? "&#34;"
           : code == '\'' ? "&#39;"
                          : NULL;
}

Object string_escaped(Heap *heap, Object string) {
    if (string.safe)
        return string;
    Builder builder = {.heap = heap};
    builder_add_escaped(&builder, string, escape_html);
    Object escaped = builder_finish(&builder);
    escaped.safe = true;
    return escaped;
}
