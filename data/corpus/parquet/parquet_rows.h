/* Any run of rows of a Parquet file, for a reader that shuffles. tessera-arrow reads them, as for
 * columnar.h, and unpacks only the pages that hold them. It is started by the first read, and
 * serves any number of files. */
#pragma once

#include <sys/types.h>

#include "base/buffers.h"
#include "data/corpus/parquet/parquet_messages.h"

enum { MAX_PARQUET_COLUMNS = 8 };

typedef struct {
    bool is_null;
    int64_t value; /* the integer, or the number of bytes */
    const char *bytes;
} ParquetCell;

typedef struct {
    ColumnKind kind;
    ParquetCell *cells; /* by row, if they are integers or bytes */
} ParquetColumn;

/* Zeroed, it is ready. What was read lasts until the next read. */
typedef struct {
    pid_t process;
    int socket;
    char *reply;
    int64_t rows; /* in the whole file */
    ParquetColumn columns[MAX_PARQUET_COLUMNS];
    const char *others; /* the other columns' names, each with its NUL, and then an empty one */
} ParquetRows;

/* `names` ends with NULL, and is the same in every call. */
Status parquet_rows_read(ParquetRows *table, const char *path, const char *const *names,
                         int64_t first, int64_t count);
/* Ends the program, and leaves the table as if zeroed. */
void parquet_rows_close(ParquetRows *table);

/* Whether the file is Parquet, and its schema spells this name. It needs no Arrow. */
bool parquet_names_column(const char *path, const char *name);
