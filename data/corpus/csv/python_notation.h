/* Lists and dicts as Python prints them, which is how pandas and `datasets` write them in a cell.
 */
#pragma once

#include "data/corpus/csv/records.h"

/* Adds the cell in JSON's spelling. What is no literal stays, so the result may not be JSON. */
void python_notation_to_json(Cell cell, Text *json);
