// Capturing a graph, and the host's part in replaying one.
#include "ops/graph.h"

#include <stdlib.h>
#include <string.h>

#include "core/capture.h"
#include "ops/internal.h"
#include "ops/random.h"

// What the captured calls need of a leaf's gradient, and what they leave.
typedef struct {
  enum { ANY_GRADIENT, NO_GRADIENT, DENSE_GRADIENT } needs;
  bool sets, trains;
  moe_tensor *grad, *grad_ids;
  float scale_before, scale_after;  // Its `local_scale`, which says whether the gradient is reduced between ranks.
} outcome;

struct moe_graph {
  moe_object object;
  moe_capture noted;      // Once the capture has ended, `version` is how far a storage's rose.
  outcome *outcomes;      // For each leaf.
  void *executable;       // The back end's, or on a host NULL.
  moe_launches launches;  // A host's.
  moe_kernel_settings settings;
  moe_random_state random;  // At the start, and afterwards how far each stream moved.
  bool draws[MOE_RANDOM_STREAMS];
  char suspects[sizeof((moe_device *)0)->suspects];
};

static moe_graph capturing;  // The one being captured.

static void destroy_graph(void *object) {
  moe_graph *graph = object;
  moe_capture *noted = &graph->noted;
  if (graph->executable) noted->device->backend->discard(&noted->device->stream, graph->executable);
  for (size_t i = 0; i < noted->storage_count; i++)
    if (noted->storages[i].storage) {
      noted->storages[i].storage->graphs--;
      moe_release(noted->storages[i].storage);
    }
  for (size_t i = 0; i < noted->leaf_count; i++) {
    outcome left = graph->outcomes ? graph->outcomes[i] : (outcome){0};
    moe_tensor *held[] = {noted->leaves[i].leaf, noted->leaves[i].grad, noted->leaves[i].grad_ids, left.grad,
                          left.grad_ids};
    for (size_t j = 0; j < sizeof held / sizeof(moe_tensor *); j++) moe_release(held[j]);
  }
  moe_launches_free(&graph->launches);
  free(noted->storages);
  free(noted->leaves);
  free(graph->outcomes);
}

// ---- Random streams. A graph only adds to the device's counters, so it starts and ends with them at the next key.

static uint64_t next_key(moe_random_stream stream) {
  moe_random_state state = moe_get_random_state();
  uint64_t key = moe_advance_stream(stream);
  moe_set_random_state(state);
  return key;
}

static void wind_counter(moe_device *device, moe_random_stream stream) {
  if (device->random[stream].counter && device->random[stream].value == next_key(stream)) return;
  moe_random_state state = moe_get_random_state();
  moe_next_key(stream, device);
  moe_set_random_state(state);
}

static void close_streams(moe_graph *graph) {
  moe_device *device = graph->noted.device;
  for (moe_random_stream stream = MOE_STREAM_SHARED; stream < MOE_RANDOM_STREAMS; stream++) {
    graph->draws[stream] = device->random[stream].counter->storage->capture_entry != 0;
    if (graph->draws[stream]) wind_counter(device, stream);
  }
}

static void rewind_streams(moe_graph *graph) {
  moe_random_state end = moe_get_random_state();
  moe_set_random_state(graph->random);
  for (moe_random_stream stream = MOE_STREAM_SHARED; stream < MOE_RANDOM_STREAMS; stream++) {
    graph->noted.device->random[stream].value = next_key(stream);
    graph->random.draws[stream] = end.draws[stream] - graph->random.draws[stream];
  }
}

// ---- Capturing

bool moe_can_capture(const moe_device *device) { return device->backend->begin_capture != NULL; }

static bool begin(moe_device *device) {
  if (!moe_check_not_capturing("another capture")) return false;
  for (moe_random_stream stream = MOE_STREAM_SHARED; stream < MOE_RANDOM_STREAMS; stream++)
    wind_counter(device, stream);
  if (moe_failed()) return false;
  if (device->backend->is_host) {
    device->captured_launches = &capturing.launches;
  } else {
    moe_empty_cache(device);  // So that whatever is idle at the end is the graph's.
    if (!moe_device_check(device, device->backend->begin_capture(&device->stream))) return false;
  }
  capturing =
      (moe_graph){.noted.device = device, .settings = device->stream.settings, .random = moe_get_random_state()};
  moe_running_capture = &capturing.noted;
  return true;
}

bool moe_begin_capture(moe_device *device) {
  return MOE_CHECK(moe_can_capture(device), "%s has no graphs", device->name) && begin(device);
}

bool moe_begin_host_capture(moe_device *device) {
  return MOE_CHECK(device->backend->is_host, "%s is not a host", device->name) && begin(device);
}

static void note_outcomes(moe_graph *graph) {
  graph->outcomes = calloc(graph->noted.leaf_count + 1, sizeof *graph->outcomes);
  if (!graph->outcomes) moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  for (size_t i = 0; i < graph->noted.leaf_count && !moe_failed(); i++) {
    moe_captured_leaf first = graph->noted.leaves[i];
    bool lives_on = first.leaf->object.references > 1;  // Or the calls made it for themselves, as recompute does.
    bool is_read = first.grad && first.grad->storage->capture_entry;
    if (is_read && first.grad_ids) moe_check_not_capturing("using a sparse gradient from before the call");
    if (is_read && first.grad->grad_state && first.grad->grad_state->shard_bounds)
      moe_check_not_capturing("using a sharded gradient from before the call");
    graph->outcomes[i] = (outcome){
        .needs = is_read                   ? DENSE_GRADIENT
                 : first.grad || !lives_on ? ANY_GRADIENT
                                           : NO_GRADIENT,
        .sets = is_read || first.leaf->grad != first.grad,
        .scale_before = moe_grad_state_of(first.leaf)->captured_scale,
        .scale_after = moe_grad_state_of(first.leaf)->local_scale,
        .trains = first.leaf->requires_grad,
        .grad = moe_retain(first.leaf->grad),
        .grad_ids = moe_retain(first.leaf->grad_ids),
    };
  }
}

// Stops noting, and gives the graph a hold on every storage.
static void stop(moe_graph *graph) {
  moe_capture *noted = &graph->noted;
  const moe_backend *backend = noted->device->backend;
  moe_result result = backend->is_host ? NULL : backend->end_capture(&noted->device->stream, &graph->executable);
  noted->device->captured_launches = NULL;
  for (moe_captured_storage *each = noted->storages; each < noted->storages + noted->storage_count; each++) {
    if (!each->storage) continue;
    if (each->is_new && !backend->is_host) moe_retain(each->storage);
    each->storage->capture_entry = 0;
    each->storage->graphs++;
    each->version = each->storage->version - each->version + each->is_new;
  }
  moe_running_capture = NULL;
  for (moe_captured_leaf *first = noted->leaves; first < noted->leaves + noted->leaf_count; first++) {
    moe_grad_state *state = moe_grad_state_of(first->leaf);
    state->is_captured = false;
    state->local_scale = state->captured_scale;
    moe_assign(&first->leaf->grad, first->grad);
    moe_assign(&first->leaf->grad_ids, first->grad_ids);
  }
  rewind_streams(graph);
  memcpy(graph->suspects, noted->device->suspects, sizeof graph->suspects);
  if (result) moe_device_check(noted->device, result);
}

// Nothing but graphs can reach what the calls read, so they would read something else now.
static bool is_stale(const moe_graph *graph) {
  for (size_t i = 0; i < graph->noted.storage_count; i++) {
    moe_captured_storage each = graph->noted.storages[i];
    if (!each.is_new && each.storage->object.references == each.storage->graphs) return true;
  }
  return false;
}

// A gradient that was only thrown away need not outlive the capture.
static void drop_unread_gradients(moe_graph *graph) {
  for (size_t i = 0; i < graph->noted.leaf_count; i++)
    if (graph->outcomes[i].needs == ANY_GRADIENT) {
      moe_assign(&graph->noted.leaves[i].grad, NULL);
      moe_assign(&graph->noted.leaves[i].grad_ids, NULL);
    }
}

moe_graph *moe_end_capture(void) {
  if (!moe_running_capture) {
    moe_fail(MOE_INVALID, "no capture is running");
    return NULL;
  }
  moe_device *device = capturing.noted.device;
  close_streams(&capturing);
  note_outcomes(&capturing);
  while (!moe_failed() && !device->backend->is_host && moe_idle_block_bytes(device))
    moe_storage_new(device, moe_idle_block_bytes(device));
  stop(&capturing);
  if (MOE_CHECK(!is_stale(&capturing),
                "the function replaces a tensor that it has read, as in `total = total + x`, so a replay would read "
                "the old one again; change it in place, as in `total:add_(x)`"))
    drop_unread_gradients(&capturing);
  moe_graph *graph = moe_object_new(sizeof *graph, destroy_graph);
  if (!graph) {
    destroy_graph(&capturing);
    return NULL;
  }
  capturing.object = graph->object;
  *graph = capturing;
  return graph;
}

void moe_cancel_capture(void) {
  if (!moe_running_capture) return;
  stop(&capturing);
  destroy_graph(&capturing);
}

// ---- Replaying

static bool has_gradient_as_then(const moe_tensor *leaf, const outcome *then) {
  return leaf->grad && !leaf->grad_ids && !moe_grad_bounds(leaf) && leaf->grad_state->local_scale == then->scale_before;
}

moe_graph_fit moe_check_graph(const moe_graph *graph) {
  if (!moe_check_not_capturing("a replay") || !moe_check_fault(graph->noted.device)) return MOE_GRAPH_DIFFERS;
  if (is_stale(graph)) return MOE_GRAPH_STALE;
  for (size_t i = 0; i < graph->noted.leaf_count; i++) {
    const moe_tensor *leaf = graph->noted.leaves[i].leaf;
    if (graph->outcomes[i].needs == NO_GRADIENT && leaf->grad) return MOE_GRAPH_DIFFERS;
    if (graph->outcomes[i].needs == DENSE_GRADIENT && !has_gradient_as_then(leaf, &graph->outcomes[i]))
      return MOE_GRAPH_DIFFERS;
    if (leaf->requires_grad != graph->outcomes[i].trains) return MOE_GRAPH_DIFFERS;
  }
  moe_kernel_settings then = graph->settings, now = graph->noted.device->stream.settings;
  bool same_kernels = then.expert_gemm == now.expert_gemm && then.allow_tf32 == now.allow_tf32 &&
                      then.allow_nondeterministic == now.allow_nondeterministic;
  return same_kernels ? MOE_GRAPH_FITS : MOE_GRAPH_DIFFERS;
}

static void bring_in_state(const moe_graph *graph) {
  for (moe_random_stream stream = MOE_STREAM_SHARED; stream < MOE_RANDOM_STREAMS; stream++)
    if (graph->draws[stream]) wind_counter(graph->noted.device, stream);
  for (size_t i = 0; i < graph->noted.leaf_count; i++) {
    moe_captured_leaf first = graph->noted.leaves[i];
    if (graph->outcomes[i].needs == DENSE_GRADIENT && first.leaf->grad->storage != first.grad->storage)
      moe_map(MOE_MAP_COPY, first.grad, &first.leaf->grad, 1);
  }
}

static void leave_state(const moe_graph *graph) {
  moe_device *device = graph->noted.device;
  moe_random_state state = moe_get_random_state();
  for (moe_random_stream stream = MOE_STREAM_SHARED; stream < MOE_RANDOM_STREAMS; stream++) {
    state.draws[stream] += graph->random.draws[stream];
    if (graph->draws[stream]) device->random[stream].value += graph->random.draws[stream];
  }
  moe_set_random_state(state);
  for (size_t i = 0; i < graph->noted.storage_count; i++)
    if (graph->noted.storages[i].storage) graph->noted.storages[i].storage->version += graph->noted.storages[i].version;
  for (size_t i = 0; i < graph->noted.leaf_count; i++)
    if (graph->outcomes[i].sets) {
      moe_assign(&graph->noted.leaves[i].leaf->grad, graph->outcomes[i].grad);
      moe_assign(&graph->noted.leaves[i].leaf->grad_ids, graph->outcomes[i].grad_ids);
      graph->noted.leaves[i].leaf->grad_state->local_scale = graph->outcomes[i].scale_after;
    }
  if (!*device->suspects) memcpy(device->suspects, graph->suspects, sizeof graph->suspects);
}

bool moe_replay(const moe_graph *graph) {
  if (moe_failed()) return false;
  moe_device *device = graph->noted.device;
  bring_in_state(graph);
  if (device->backend->is_host)
    moe_launches_run(&graph->launches, device);
  else if (!moe_failed())
    moe_device_check(device, device->backend->replay(&device->stream, graph->executable));
  if (moe_failed()) return false;
  moe_note_work(0, 1);
  leave_state(graph);
  return true;
}

moe_tensor *moe_alias(moe_tensor *contiguous) {
  if (!MOE_CHECK(moe_is_contiguous(contiguous), "only a contiguous tensor has an alias")) return NULL;
  moe_storage *storage = moe_storage_borrow(contiguous->device, moe_data(contiguous), contiguous->storage);
  if (!storage) return NULL;
  storage->bytes = (size_t)moe_count(contiguous) * moe_dtype_size(contiguous->dtype);
  return moe_view_of_storage(storage, contiguous->shape, contiguous->dtype);
}
