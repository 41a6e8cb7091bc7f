/* Which of a row's columns is read as which field: --field and --column. A column that is not
 * mapped is the field of its own name. */
#pragma once

#include "base/path.h"
#include "data/corpus/json/json_row.h"

enum { MAX_MAPPINGS = 32 };

/* Zeroed, nothing is mapped. The texts are the caller's. */
typedef struct {
    const char *content; /* the field that holds all of a row's content, or NULL */
    int count;
    const char *fields[MAX_MAPPINGS], *columns[MAX_MAPPINGS];
} Columns;

/* `content` may be NULL, and each of `mappings` is FIELD=COLUMN. */
Status columns_parse(const char *content, const Names *mappings, Columns *columns);

/* The number of the mapping that gives this row the field, or -1. */
int columns_mapping(const Columns *columns, const Value *row, const char *field);
/* A row without the column that is mapped to a field may have the field itself. */
Value columns_get(const Columns *columns, const Value *row, const char *field);
const char *columns_field_of(const Columns *columns, const char *column);

/* Adds the columns of which a table must have one. */
void columns_list_content(const Columns *columns, Names *names);

/* The flags that would read a row of no known shape, from the names of its columns of text and of
 * messages, as whole sentences. */
Path columns_advice(const Names *texts, const Names *chats);
