#include "core/pool.h"

#include <stdlib.h>

#include "core/capture.h"
#include "core/device.h"
#include "moe/free_memory.h"

struct moe_block {
  void *data;
  size_t bytes;
  moe_block *next;
};

enum { SMALLEST_BLOCK = 256, CACHE_ALLOWANCE = 256 << 20 };

static size_t used_on_all_devices;
static void (*reclaimer)(void);

// Eight sizes to each doubling, so that a block wastes an eighth of itself at most.
static size_t size_step(size_t bytes) { return (size_t)1 << (60 - __builtin_clzll(bytes)); }

static size_t round_up(size_t bytes) {
  if (bytes <= SMALLEST_BLOCK) return SMALLEST_BLOCK;
  return (bytes + size_step(bytes) - 1) / size_step(bytes) * size_step(bytes);
}

static moe_size_class *class_of(moe_pool *pool, size_t rounded) {
  return &pool->classes[(size_t)(63 - __builtin_clzll(rounded)) * 8 + rounded / size_step(rounded) % 8];
}

size_t moe_idle_block_bytes(const moe_device *device) {
  for (int size = 0; size < MOE_SIZE_CLASSES; size++)
    if (device->pool.classes[size].idle) return device->pool.classes[size].idle->bytes;
  return 0;
}

// NULL if the class has none.
static moe_block *pop_idle(moe_pool *pool, moe_size_class *blocks) {
  moe_block *block = blocks->idle;
  if (!block) return NULL;
  blocks->idle = block->next;
  pool->memory.cached -= block->bytes;
  return block;
}

static void release_idle(moe_device *device, moe_size_class *blocks) {
  moe_block *block = pop_idle(&device->pool, blocks);
  device->backend->release(&device->stream, block->data);
  blocks->count--;
  free(block);
}

static bool prepare_release(moe_device *device) {
  if (moe_running_capture) return false;           // What it has recorded may use any idle block.
  if (device->before_wait) device->before_wait();  // Releasing waits for the device, and has no deadline.
  return true;
}

void moe_empty_cache(moe_device *device) {
  if (!prepare_release(device)) return;
  for (moe_size_class *blocks = device->pool.classes; blocks < device->pool.classes + MOE_SIZE_CLASSES; blocks++) {
    while (blocks->idle) release_idle(device, blocks);
    blocks->needed = 0;
  }
  if (device->side_stream) moe_empty_cache(device->side_stream);
}

static size_t total_with(const moe_pool *pool, size_t bytes) { return pool->memory.used + pool->memory.cached + bytes; }

static bool has_room(const moe_device *device, size_t bytes) {
  size_t capacity = device->stream.capacity;
  return !capacity || total_with(&device->pool, bytes) + device->pool.reserved <= capacity;
}

bool moe_reserve_memory(moe_device *device, size_t bytes) {
  if (!has_room(device, bytes)) {
    if (reclaimer) reclaimer();
    moe_empty_cache(device);
    if (!has_room(device, bytes)) return false;
  }
  device->pool.reserved += bytes;
  return true;
}

void moe_unreserve_memory(moe_device *device, size_t bytes) { device->pool.reserved -= bytes; }

static size_t lesser(size_t a, size_t b) { return a < b ? a : b; }

// The most that the pool can hold, as far as it knows.
static size_t ceiling(const moe_device *device) {
  const moe_pool *pool = &device->pool;
  size_t bytes = pool->available ? lesser(pool->limit, pool->available) : pool->limit;
  return device->stream.capacity ? lesser(bytes, device->stream.capacity - pool->reserved) : bytes;
}

bool moe_pool_is_filling(const moe_device *device) {
  const moe_pool *pool = &device->pool;
  return pool->memory.used > pool->survivors && pool->memory.used > pool->survivors / 2 + ceiling(device) / 2;
}

static moe_block *new_block(moe_device *device, size_t bytes) {
  moe_pool *pool = &device->pool;
  if (total_with(pool, bytes) > pool->limit || !has_room(device, bytes)) return NULL;
  moe_block *block = malloc(sizeof *block);
  if (!block) return NULL;
  // Libraries and other processes take memory too, so the device is asked each time.
  if (device->backend->free_bytes && !moe_running_capture)
    pool->available = total_with(pool, device->backend->free_bytes(&device->stream));
  *block = (moe_block){.data = device->backend->allocate(&device->stream, bytes), .bytes = bytes};
  if (!block->data) {
    free(block);
    return NULL;
  }
  class_of(pool, bytes)->count++;
  return block;
}

// The class that can best spare an idle block, or NULL. Blocks that only garbage has filled go before those that a step
// is known to need, so a loop settles on the blocks that it keeps. Among equals, the smallest that is enough goes.
static moe_size_class *class_to_shrink(moe_pool *pool, size_t shortfall) {
  moe_size_class *best = NULL;
  bool best_is_spare = false;
  for (moe_size_class *blocks = pool->classes; blocks < pool->classes + MOE_SIZE_CLASSES; blocks++) {
    if (!blocks->idle) continue;
    bool is_spare = blocks->count > blocks->needed;
    if (best && (is_spare == best_is_spare ? best->idle->bytes >= shortfall : best_is_spare)) continue;
    best = blocks;
    best_is_spare = is_spare;
  }
  return best;
}

// Releases idle blocks until a new one fits, and no more: each release waits for the device.
static moe_block *new_block_in_place_of_idle(moe_device *device, size_t bytes) {
  moe_pool *pool = &device->pool;
  moe_block *block = new_block(device, bytes);
  while (!block && pool->memory.cached > 0 && prepare_release(device)) {
    do {
      size_t total = total_with(pool, bytes);
      release_idle(device, class_to_shrink(pool, total > ceiling(device) ? total - ceiling(device) : bytes));
    } while (pool->memory.cached > 0 && total_with(pool, bytes) > ceiling(device));
    block = new_block(device, bytes);
  }
  if (block || !device->side_stream) return block;
  moe_empty_cache(device->side_stream);
  return new_block(device, bytes);
}

static moe_block *take_block(moe_device *device, size_t bytes) {
  moe_pool *pool = &device->pool;
  moe_size_class *blocks = class_of(pool, bytes);
  if (blocks->idle) return pop_idle(pool, blocks);
  // A program whose shapes keep changing would otherwise fill the cache with sizes that it never asks for again.
  if (pool->memory.cached > 2 * pool->memory.peak + CACHE_ALLOWANCE) moe_empty_cache(device);
  moe_block *block = total_with(pool, bytes) <= ceiling(device) ? new_block(device, bytes) : NULL;
  if (block) return block;

  // The device is full. Garbage may hold a block of this size, which is had without a wait.
  if (reclaimer) reclaimer();
  if (blocks->idle) return pop_idle(pool, blocks);
  block = new_block_in_place_of_idle(device, bytes);
  if (block) blocks->needed = blocks->count;
  return block;
}

static void destroy_storage(void *object) {
  moe_storage *storage = object;
  moe_capture_death(storage);
  moe_release(storage->lazy);
  moe_release(storage->lender);
  if (!storage->block) return;
  moe_pool *pool = &storage->device->pool;
  moe_size_class *blocks = class_of(pool, storage->block->bytes);
  storage->block->next = blocks->idle;
  blocks->idle = storage->block;
  pool->memory.used -= storage->block->bytes;
  pool->survivors = lesser(pool->survivors, pool->memory.used);
  pool->memory.cached += storage->block->bytes;
  used_on_all_devices -= storage->block->bytes;
}

static uint64_t storage_epoch;

uint64_t moe_advance_storage_epoch(void) { return ++storage_epoch; }

moe_storage *moe_storage_new(moe_device *device, size_t bytes) {
  moe_storage *storage = moe_object_new(sizeof *storage, destroy_storage);
  if (!storage) return NULL;
  moe_memory *memory = &device->pool.memory;
  moe_block *block = take_block(device, round_up(bytes));
  if (!block) {
    if (device->backend->last_refusal) moe_device_check(device, device->backend->last_refusal());
    moe_fail(MOE_OUT_OF_MEMORY, "out of memory on %s: %zu bytes wanted, with %zu in use", device->name, bytes,
             memory->used);
    return NULL;
  }
  storage->device = device;
  storage->data = block->data;
  storage->bytes = bytes;
  storage->block = block;
  storage->epoch = storage_epoch;
  moe_note_work((int64_t)bytes, 0);
  memory->used += block->bytes;
  used_on_all_devices += block->bytes;
  if (memory->used > memory->peak) memory->peak = memory->used;
  if (device->backend->poison_block) device->backend->poison_block(&device->stream, block->data, bytes, block->bytes);
  if (moe_running_capture) moe_capture_storage(storage, true);
  return storage;
}

moe_storage *moe_storage_borrow(moe_device *device, void *data, void *lender) {
  moe_storage *storage = moe_object_new(sizeof *storage, destroy_storage);
  if (!storage) return NULL;
  storage->device = device;
  storage->data = data;
  storage->lender = moe_retain(lender);
  storage->epoch = storage_epoch;
  return storage;
}

moe_memory moe_device_memory(const moe_device *device) { return device->pool.memory; }

size_t moe_free_memory(moe_device *device) {
  if (!device->backend->free_bytes || moe_running_capture) return SIZE_MAX;
  return device->backend->free_bytes(&device->stream) + device->pool.memory.cached;
}
size_t moe_memory_used(void) { return used_on_all_devices; }
void moe_reset_peak_memory(moe_device *device) { device->pool.memory.peak = device->pool.memory.used; }
void moe_set_reclaimer(void (*reclaim)(void)) { reclaimer = reclaim; }

void moe_set_memory_limit(moe_device *device, size_t bytes) {
  device->pool.limit = bytes;
  moe_empty_cache(device);
}
