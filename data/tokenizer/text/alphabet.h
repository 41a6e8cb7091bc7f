/* The alphabet of byte-level BPE, which spells a printable byte as the character of that number,
 * and the 68 others, in order, as the characters from 256 on. */
#pragma once

#include <stdint.h>

static inline int32_t alphabet_character(unsigned char byte) {
    if (byte <= ' ')
        return 256 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 256 + 33 + byte - 0x7F;
    return byte == 0xAD ? 256 + 67 : byte;
}

/* The reverse, or -1. */
static inline int alphabet_byte(int32_t code) {
    int moved = code - 256;
    int byte = moved < 0 ? code : moved < 33 ? moved : moved < 67 ? moved - 33 + 0x7F : 0xAD;
    return alphabet_character((unsigned char)byte) == code ? byte : -1;
}
