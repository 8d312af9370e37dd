// Memory, faults and the table.
#include <stdlib.h>
#include <string.h>

#include "reference.h"

static moe_fault fault;

void raise_fault(moe_stream *stream, moe_fault_kind kind, int64_t id, int64_t limit) {
  if (!has_fault(stream)) *(moe_fault *)stream->state = (moe_fault){kind, id, limit};
}

bool has_fault(const moe_stream *stream) { return ((const moe_fault *)stream->state)->kind != MOE_FAULT_NONE; }

static moe_fault take_fault(moe_stream *stream) {
  moe_fault taken = fault;
  fault.kind = MOE_FAULT_NONE;
  return taken;
}

double *zeroed_scratch(moe_stream *stream, int64_t count) {
  double *scratch = stream->scratch(stream, (size_t)count * sizeof(double));
  return scratch ? memset(scratch, 0, (size_t)count * sizeof(double)) : NULL;
}

static int device_count(void) { return 1; }

static moe_result open_device(moe_stream *stream) {
  stream->state = &fault;
  return NULL;
}

static void *allocate(moe_stream *stream, size_t bytes) { return aligned_alloc(64, (bytes + 63) / 64 * 64); }
static void release(moe_stream *stream, void *block) { free(block); }

// NaN in both float types, so that reading what was never written shows.
static void poison_block(moe_stream *stream, void *block, size_t used, size_t capacity) { memset(block, 0xff, used); }

static moe_result copy(moe_stream *stream, void *to, const void *from, size_t bytes) {
  memcpy(to, from, bytes);
  return NULL;
}

static moe_result synchronize(moe_stream *stream) { return NULL; }

#define TABLE_ENTRY(name, arguments) .name = reference_##name,

const moe_backend *moe_backend_entry(int version) {
  static const moe_backend backend = {
      .is_host = true,
      .device_count = device_count,
      .open = open_device,
      .allocate = allocate,
      .release = release,
      .poison_block = poison_block,
      .upload = copy,
      .download = copy,
      .synchronize = synchronize,
      .take_fault = take_fault,
      MOE_KERNELS(TABLE_ENTRY)  // One for each kernel.
  };
  return version == MOE_BACKEND_VERSION ? &backend : NULL;
}
