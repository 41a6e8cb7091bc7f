#include "engine/run/data/reading_record.h"

#include "data/prepare/note.h"

Status reading_record_from_json(const json_t *manifest, ReadingRecord *record) {
    bool reads_csv = false;
    TRY(json_optional_boolean(manifest, "reads_csv", &reads_csv));
    record->tables_as_text = !reads_csv;
    return date_from_json(manifest, "template_date", &record->date);
}

void reading_record_to_json(const ReadingRecord *record, json_t *manifest) {
    json_object_update_new(manifest, json_pack("{s:b, s:o*}", "reads_csv", !record->tables_as_text,
                                               "template_date", date_to_json(record->date)));
}
