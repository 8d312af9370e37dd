// Finding back ends, opening devices and running kernels on them.
#include "core/device.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/capture.h"
#include "core/library.h"
#include "moe/job.h"

enum { NAME_LIMIT = 24 };

static moe_device *devices, *default_device;

// NULL without a failure means that the back end is not installed.
static const moe_backend *load_backend(const char *name) {
  return strcmp(name, "cpu") == 0 ? moe_cpu_backend() : moe_load_library(name, "moe_backend_entry", false);
}

int moe_device_count(const char *name) {
  const moe_backend *backend = moe_failed() ? NULL : load_backend(name);
  return backend ? backend->device_count() : 0;
}

static void *scratch(moe_stream *stream, size_t bytes) {
  moe_storage *storage = moe_storage_new((moe_device *)stream, bytes);
  return storage ? storage->data : NULL;
}

static bool prepare_wait(moe_stream *stream) { return moe_prepare_wait((moe_device *)stream); }

moe_stream moe_new_stream(int index) {
  return (moe_stream){.index = index, .scratch = scratch, .prepare_wait = prepare_wait, .warn = moe_warn};
}

static moe_device *open_device(const moe_backend *backend, const char *kind, int index) {
  for (moe_device *device = devices; device; device = device->next)
    if (device->backend == backend && device->stream.index == index) return device;
  int count = backend->device_count();
  moe_result refusal = count == 0 && backend->last_refusal ? backend->last_refusal() : NULL;
  if (!MOE_CHECK(!refusal, "no %s device can be used: %s", kind, refusal) ||
      !MOE_CHECK(count > 0, "there is no %s device on this machine, or its driver is missing", kind) ||
      !MOE_CHECK(index < count, "there is no device %s:%d; the last is %s:%d", kind, index, kind, count - 1))
    return NULL;
  moe_device *device = calloc(1, sizeof *device);
  if (!device) {
    moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return NULL;
  }
  device->stream = moe_new_stream(index);
  device->backend = backend;
  device->pool.limit = SIZE_MAX;
  snprintf(device->name, sizeof device->name, backend->is_host ? "%s" : "%s:%d", kind, index);
  if (!moe_device_check(device, backend->open(&device->stream))) {
    free(device);
    return NULL;
  }
  device->next = devices;
  return devices = device;
}

// The ranks on a machine take its devices in turn.
static int own_index(const moe_backend *backend) {
  int rank = moe_this_job().local_rank, count = rank > 0 ? backend->device_count() : 0;
  return count > 0 ? rank % count : 0;
}

moe_device *moe_device_named(const char *name) {
  if (moe_failed()) return NULL;
  for (moe_device *device = devices; device; device = device->next)
    if (strcmp(device->name, name) == 0) return device;
  size_t length = strcspn(name, ":");
  const char *number = name[length] ? name + length + 1 : "0";
  size_t digits = strspn(number, "0123456789");
  char kind[NAME_LIMIT] = "";
  if (length < sizeof kind && digits > 0 && digits < 5 && !number[digits]) memcpy(kind, name, length);
  const moe_backend *backend = *kind ? load_backend(kind) : NULL;
  if (backend) return open_device(backend, kind, name[length] ? (int)strtol(number, NULL, 10) : own_index(backend));
  if (strcmp(kind, "cuda") == 0)
    moe_fail(MOE_INVALID, "the CUDA back end is not built; it needs a GPU and the CUDA toolkit");
  else
    moe_fail(MOE_INVALID, "unknown device '%s'; use 'cpu', 'cuda' or 'cuda:N'", name);
  return NULL;
}

// The CUDA back end brings 200 MB of libraries, so it is tried only where there is a driver.
static bool has_gpu(void) { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) && moe_device_count("cuda") > 0; }

moe_device *moe_default_device(void) {
  if (moe_failed()) return NULL;
  if (default_device) return default_device;
  const char *chosen = getenv("MOE_DEVICE");
  default_device = moe_device_named(chosen && *chosen ? chosen : has_gpu() ? "cuda" : "cpu");
  moe_blame(chosen && *chosen ? "MOE_DEVICE" : "the default device (MOE_DEVICE=cpu avoids the GPU)");
  return default_device;
}

void moe_set_default_device(moe_device *device) {
  if (!moe_failed()) default_device = device;
}

const char *moe_device_name(const moe_device *device) { return device->name; }

bool moe_some_device_is_filling(void) {
  for (const moe_device *device = devices; device; device = device->next)
    if (moe_pool_is_filling(device)) return true;
  return false;
}

void moe_note_collection(void) {
  for (moe_device *device = devices; device; device = device->next) device->pool.survivors = device->pool.memory.used;
}

moe_kernel_settings *moe_device_settings(moe_device *device) { return &device->stream.settings; }

int moe_device_fast_paths(moe_device *device, moe_fast_path list[MOE_MAX_FAST_PATHS]) {
  int count = 0;
  if (moe_failed() || !device->backend->fast_paths || !moe_prepare_wait(device) || !moe_begin_launch(device)) return 0;
  return moe_end_launch(device, device->backend->fast_paths(&device->stream, list, &count)) ? count : 0;
}

bool moe_device_check(moe_device *device, moe_result result) {
  if (result) moe_fail(MOE_DEVICE_ERROR, "%s: %s", device->name, result);
  return !moe_failed();
}

bool moe_begin_launch(moe_device *device) {
  if (!moe_check_captured_device(device)) return false;
  device->launch_scope = moe_scope_open();
  moe_note_work(0, 1);
  if (device->backend->mark) device->backend->mark(moe_running_name());
  return true;
}

bool moe_end_launch(moe_device *device, moe_result result) {
  if (device->backend->mark) device->backend->mark(NULL);
  moe_scope_close(device->launch_scope);
  return moe_device_check(device, result) && (!device->backend->is_host || moe_check_fault(device));
}

bool moe_prepare_wait(moe_device *device) {
  return moe_check_not_capturing("a wait for the device") && (!device->before_wait || device->before_wait());
}

bool moe_synchronize(void) {
  for (moe_device *device = devices; device && !moe_failed(); device = device->next)
    if (moe_prepare_wait(device) && moe_device_check(device, device->backend->synchronize(&device->stream)))
      moe_check_idle(device);
  return !moe_failed();
}
