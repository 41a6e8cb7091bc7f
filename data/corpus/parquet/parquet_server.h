// tessera-arrow's side of parquet_messages.h.
#pragma once

#include <string>
#include <vector>

// Gives the program's exit status.
int serve_parquet_rows(const std::vector<std::string> &columns);
