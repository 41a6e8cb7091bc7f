/* Cuts a stream of UTF-8 into JSON rows for the feed, whose `source` says where they are from. Only
 * the boundaries are found here; workers check what lies between them. */
#pragma once

#include "data/corpus/feed.h"
#include "data/corpus/streams/stream.h"

/* JSON Lines; or arrays of rows, or indented rows one after another. */
Status frame_rows(Stream *stream, Feed *feed);

/* Whether it begins as rows do: with an object and a key, perhaps in an array. */
bool begins_like_rows(Stream *stream);
