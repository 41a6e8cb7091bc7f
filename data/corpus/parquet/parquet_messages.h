/* What parquet_rows.c and `tessera-arrow parquet-rows COLUMN...` say to each other, over the
 * program's standard input and output. It answers each request in turn, and ends with its input. */
#pragma once

#include <stdint.h>

#define PARQUET_ROWS_COMMAND "parquet-rows"

/* The path follows it. */
typedef struct {
    int64_t first, count, path_bytes;
} ParquetRequest;

/* What follows is the reason for a failure. Or it is, for each column, its kind as an int64_t, and
 * its cells if they are integers or bytes; and then each other column's name and a NUL. */
typedef struct {
    int64_t failed, rows_in_file, bytes;
} ParquetReply;

typedef enum { COLUMN_ABSENT, COLUMN_OF_INTEGERS, COLUMN_OF_BYTES, COLUMN_OF_OTHERS } ColumnKind;

/* The value is the integer, or the number of bytes that follow it. */
typedef struct {
    int64_t is_null, value;
} CellHeader;
