// libpng's simplified interface would take 16-bit samples for linear light and brighten them, so reading uses the
// full one.
#include <png.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "codecs.h"

enum { DEFLATE_BEST_RATIO = 1032 };

typedef struct {
  const unsigned char *next;
  size_t left;
} source;

static void on_error(png_structp png, png_const_charp message) {
  image *out = png_get_error_ptr(png);
  snprintf(out->cause, sizeof out->cause, "%s", message);
  png_longjmp(png, 1);
}

// These are about colour profiles and comments, never about the pixels.
static void on_warning(png_structp png, png_const_charp message) {}

static void read_bytes(png_structp png, png_bytep to, size_t count) {
  source *from = png_get_io_ptr(png);
  if (count > from->left) png_error(png, "the file is truncated");
  memcpy(to, from->next, count);
  from->next += count;
  from->left -= count;
}

static bool read_pixels(png_structp png, png_infop info, size_t length, image *out) {
  if (setjmp(png_jmpbuf(png))) return false;
  // Comments and colour profiles are of no use here, and unpacking them can take long.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
  png_read_info(png, info);
  size_t height = png_get_image_height(png, info), width = png_get_image_width(png, info);
  size_t stored_bytes = height * png_get_rowbytes(png, info);
  if (!check_pixel_count(out, height, width, stored_bytes / DEFLATE_BEST_RATIO <= length)) return false;
  png_set_expand(png);  // Palettes, fewer than 8 bits, and a transparent colour.
  png_set_scale_16(png);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  if (!allocate_pixels(out, height, width, png_get_channels(png, info))) return false;
  for (int pass = 0; pass < passes; pass++)
    for (size_t row = 0; row < height; row++) png_read_row(png, out->pixels + row * width * out->channels, NULL);
  return true;
}

bool decode_png(const unsigned char *bytes, size_t length, image *out) {
  source from = {bytes, length};
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, out, on_error, on_warning);
  png_infop info = png_create_info_struct(png);
  png_set_read_fn(png, &from, read_bytes);
  if (!info) snprintf(out->cause, sizeof out->cause, "libpng could not start");
  bool decoded = info && read_pixels(png, info, length, out);
  png_destroy_read_struct(&png, &info, NULL);
  return decoded;
}

void *encode_png(image *in, size_t *length) {
  static const png_uint_32 formats[] = {PNG_FORMAT_GRAY, PNG_FORMAT_GA, PNG_FORMAT_RGB, PNG_FORMAT_RGBA};
  png_image png = {.version = PNG_IMAGE_VERSION,
                   .width = (png_uint_32)in->width,
                   .height = (png_uint_32)in->height,
                   .format = formats[in->channels - 1]};
  *length = PNG_IMAGE_PNG_SIZE_MAX(png);
  void *bytes = malloc(*length);
  if (bytes && png_image_write_to_memory(&png, bytes, length, false, in->pixels, 0, NULL)) return bytes;
  snprintf(in->cause, sizeof in->cause, "%s", bytes ? png.message : "out of host memory");
  free(bytes);
  return NULL;
}
