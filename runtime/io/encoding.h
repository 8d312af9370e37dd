// The encoding of a text file for which the user has named none.
#pragma once
#include <stddef.h>

// The name of UTF-16 or UTF-32 if a file's first bytes have its signature, as in section 5.2 of YAML 1.2; else NULL.
const char *moe_wide_encoding(const char *head, size_t length);

// "UTF-8" or "WINDOWS-1252", for a sample of a file that has bytes beyond ASCII. It fails for a sample in another
// script, and warns if uchardet takes it for another Latin encoding.
const char *moe_narrow_encoding(const char *sample, size_t length, const char *path);

// Where the first line starts that has more characters in UTF-8 than invalid bytes, or `length` if there is none.
size_t moe_find_utf8_line(const char *text, size_t length);

#define MOE_ENCODING_ADVICE "save it as UTF-8, or give its encoding with the option `encoding` (--encoding)"
