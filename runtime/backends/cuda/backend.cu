// The table.
#include <nvtx3/nvToolsExt.h>

#include "kernels.cuh"
#include "runtime/fast_path.cuh"

namespace {

#ifdef CUDA_EMULATED
void poison_block(moe_stream *stream, void *block, size_t used, size_t capacity) {
  emu::recycle(Call(stream).device().stream, block, used, capacity);
}
#else
constexpr auto poison_block = nullptr;
#endif

moe_result upload_entry(moe_stream *stream, void *to, const void *host, size_t bytes) {
  Call call(stream);
  return call.guard([&] { upload(call, to, host, bytes); });
}

void *native_stream(moe_stream *stream) { return Call(stream).device().stream; }

void mark(const char *operation) { operation ? nvtxRangePushA(operation) : nvtxRangePop(); }

template <class Arguments, void (*kernel)(Call &, const Arguments &)>
moe_result entry(moe_stream *stream, const Arguments *arguments) {
  Call call(stream);
  return call.guard([&] { kernel(call, *arguments); });
}

moe_backend make_table() {
  moe_backend table = {};
  table.device_count = device_count;
  table.last_refusal = last_refusal;
  table.open = open_device;
  table.allocate = allocate;
  table.release = release;
  table.free_bytes = free_bytes;
  table.poison_block = poison_block;
  table.wait_for = wait_for;
  table.pin = pin;
  table.unpin = unpin;
  table.upload = upload_entry;
  table.download = download;
  table.synchronize = synchronize;
  table.take_fault = take_fault;
  table.native_stream = native_stream;
  table.mark = mark;
  table.fast_paths = list_fast_paths;
  table.begin_capture = begin_capture;
  table.end_capture = end_capture;
  table.replay = replay;
  table.discard = discard;
#define INSTALL(name, Arguments) table.name = entry<Arguments, name>;
  MOE_KERNELS(INSTALL)
#undef INSTALL
  return table;
}

}  // namespace

const moe_backend *moe_backend_entry(int version) {
  static const moe_backend table = make_table();
  return version == MOE_BACKEND_VERSION ? &table : nullptr;
}
