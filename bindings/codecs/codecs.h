// PNG and JPEG files in memory.
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef struct {
  size_t min_side;  // A decoder may shrink the image while neither side falls below this. 0 keeps the size.
  size_t height, width;
  size_t channels;        // Grey, grey and alpha, RGB, or RGB and alpha; one byte each.
  unsigned char *pixels;  // [height, width, channels]. The caller frees it, after a failure too.
  int orientation;        // As in Exif, from 1 to 8; or 0 if the file gives none.
  char cause[256];        // Of a failure.
} image;

// Comes before anything of the size that a header claims is allocated. `could_be_whole` says whether the file is long
// enough for that size at the format's best compression.
bool check_pixel_count(image *out, size_t height, size_t width, bool could_be_whole);
bool allocate_pixels(image *out, size_t height, size_t width, size_t channels);

bool decode_png(const unsigned char *bytes, size_t length, image *out);
// The caller frees the file's bytes. NULL after a failure, whose cause is in `in`.
void *encode_png(image *in, size_t *length);
bool decode_jpeg(const unsigned char *bytes, size_t length, image *out);
