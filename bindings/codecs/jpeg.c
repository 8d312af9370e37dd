#include <libexif/exif-data.h>
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

// These need stdio.h before them, and this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "codecs.h"

// Real files have about ten scans, and each one is a pass over the whole image.
enum { MAX_SCANS = 256 };

typedef struct {
  struct jpeg_error_mgr manager;
  struct jpeg_progress_mgr progress;
  jmp_buf escape;
  image *out;
} handler;

static void on_error(j_common_ptr jpeg) {
  handler *errors = (handler *)jpeg->err;
  jpeg->err->format_message(jpeg, errors->out->cause);
  longjmp(errors->escape, 1);
}

// After these warnings libjpeg would make up the missing pixels. The others, such as for padding, are harmless.
static void on_message(j_common_ptr jpeg, int level) {
  int code = jpeg->err->msg_code;
  bool loses_pixels =
      code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC;
  if (level < 0 && loses_pixels) on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg) {
  if (((j_decompress_ptr)jpeg)->input_scan_number <= MAX_SCANS) return;
  handler *errors = (handler *)jpeg->err;
  snprintf(errors->out->cause, sizeof errors->out->cause, "it has more than %d scans", MAX_SCANS);
  longjmp(errors->escape, 1);
}

// Huffman codes take at least a bit for each block of 8 x 8. Arithmetic ones, which are very rare, can take less.
static bool could_be_whole(j_decompress_ptr jpeg, size_t length) {
  size_t blocks = 0;
  for (int c = 0; c < jpeg->num_components; c++)
    blocks += (size_t)jpeg->comp_info[c].width_in_blocks * jpeg->comp_info[c].height_in_blocks;
  return blocks / (jpeg->arith_code ? 128 : 8) <= length;
}

// Adobe's programs, which write nearly all such files, store each ink as 255 minus its amount.
static void inks_to_rgb(image *out, bool inverted) {
  for (size_t i = 0; i < out->height * out->width; i++) {
    const unsigned char *inks = out->pixels + 4 * i;
    int flip = inverted ? 0 : 255, light = inks[3] ^ flip;
    for (size_t c = 0; c < 3; c++) out->pixels[3 * i + c] = (unsigned char)(((inks[c] ^ flip) * light + 127) / 255);
  }
  out->channels = 3;
}

// Damaged Exif data is no reason to refuse an image. Other data, such as XMP, uses the same marker.
static int read_orientation(j_decompress_ptr jpeg) {
  static const char signature[6] = "Exif";
  jpeg_saved_marker_ptr marker = jpeg->marker_list;
  while (marker && (marker->data_length < sizeof signature || memcmp(marker->data, signature, sizeof signature) != 0))
    marker = marker->next;
  ExifData *exif = marker ? exif_data_new_from_data(marker->data, marker->data_length) : NULL;
  if (!exif) return 0;
  const ExifEntry *entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  ExifByteOrder order = exif_data_get_byte_order(exif);
  ExifLong orientation = 0;
  if (entry && entry->format == EXIF_FORMAT_LONG && entry->size >= 4)
    orientation = exif_get_long(entry->data, order);
  else if (entry && entry->size >= 2)
    orientation = exif_get_short(entry->data, order);
  exif_data_unref(exif);
  return orientation <= 8 ? (int)orientation : 0;
}

static bool read_pixels(j_decompress_ptr jpeg, const unsigned char *bytes, size_t length, image *out) {
  if (setjmp(((handler *)jpeg->err)->escape)) return false;
  jpeg_create_decompress(jpeg);
  jpeg->progress = &((handler *)jpeg->err)->progress;
  jpeg_mem_src(jpeg, bytes, length);
  jpeg_save_markers(jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(jpeg, TRUE);
  out->orientation = read_orientation(jpeg);
  if (!check_pixel_count(out, jpeg->image_height, jpeg->image_width, could_be_whole(jpeg, length))) return false;
  size_t side = jpeg->image_height < jpeg->image_width ? jpeg->image_height : jpeg->image_width;
  jpeg->scale_num = jpeg->scale_denom = 1;
  while (out->min_side && jpeg->scale_denom < 8 && side / jpeg->scale_denom / 2 >= out->min_side)
    jpeg->scale_denom *= 2;

  jpeg_start_decompress(jpeg);
  if (!allocate_pixels(out, jpeg->output_height, jpeg->output_width, (size_t)jpeg->output_components)) return false;
  while (jpeg->output_scanline < jpeg->output_height)
    jpeg_read_scanlines(jpeg, &(JSAMPROW){out->pixels + jpeg->output_scanline * out->width * out->channels}, 1);
  if (jpeg->out_color_space == JCS_CMYK) inks_to_rgb(out, jpeg->saw_Adobe_marker);
  return true;
}

bool decode_jpeg(const unsigned char *bytes, size_t length, image *out) {
  handler errors = {.progress.progress_monitor = on_progress, .out = out};
  struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors.manager)};
  errors.manager.error_exit = on_error;
  errors.manager.emit_message = on_message;
  bool decoded = read_pixels(&jpeg, bytes, length, out);
  jpeg_destroy_decompress(&jpeg);
  return decoded;
}
