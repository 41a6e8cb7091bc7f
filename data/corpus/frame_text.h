/* Cuts a stream of UTF-8 that is one document into pieces for the feed, with CRLF as LF. The feed's
 * `source` says where it is from. Workers check the characters. */
#pragma once

#include "data/corpus/feed.h"
#include "data/corpus/streams/stream.h"

/* A piece begins with up to this many of the last bytes of the piece before. */
enum { PIECE_LEAD_BYTES = 2048 };

Status frame_text(Stream *stream, Feed *feed);
