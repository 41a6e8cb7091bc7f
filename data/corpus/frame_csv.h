/* Turns a stream of UTF-8 that is CSV or TSV into JSON rows for the feed, whose `source` says where
 * they are from. Workers check the characters. */
#pragma once

#include "data/corpus/feed.h"
#include "data/corpus/streams/stream.h"

/* `tabs_first` is as in header_find(). */
Status frame_csv(Stream *stream, bool tabs_first, Feed *feed);

/* Whether its first line is a header, as no prose has one: "prompt,completion", say. */
bool begins_like_csv(Stream *stream, const Columns *columns);
