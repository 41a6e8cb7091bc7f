/* Where the tokenizers library's Unicode tables differ from those of PCRE2 and utf8proc. Its
 * patterns follow Unicode 16, its normal forms Unicode 9, its Digits and lower case Unicode 17,
 * and BERT's classes of characters Unicode 8. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <utf8proc.h>

/* No character below this one differs in patterns. */
enum { FIRST_WITH_STAND_IN = 0x800 };

/* Digits' characters, as the inside of a class. */
#define NUMERIC_CLASS "\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}"

/* A character of the same length in UTF-8 that PCRE2, with Unicode 14 or later, puts in the classes
 * that Oniguruma puts `code` in. For most it is `code` itself. */
int32_t versions_stand_in(int32_t code);

/* Whether a normal form must leave `code` alone, and neither reorder nor compose across it. */
bool versions_is_inert(int32_t code);

/* Right as to whether it is Cc, Cf, Co, Mn or any P. */
utf8proc_category_t versions_bert_category(int32_t code);

int32_t versions_lower(int32_t code);
