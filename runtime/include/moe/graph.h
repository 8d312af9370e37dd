// Graphs: the work that some calls give a GPU, captured once and then replayed without them.
//
// A graph keeps all the memory that it touches, and a replay reads and writes the same places. A replay also does what
// the calls did on the host: it advances the random streams, raises the versions of what changed, and sets gradients.
#pragma once
#include "moe/tensor.h"

typedef struct moe_graph moe_graph;

bool moe_can_capture(const moe_device *device);

// From here on the device's work is only noted. Whatever a replay could not repeat fails: a wait, a copy from the host,
// work on another device.
bool moe_begin_capture(moe_device *device);

// Either ends the capture, and puts random streams and gradients back as they were: nothing has run.
moe_graph *moe_end_capture(void);
void moe_cancel_capture(void);

typedef enum {
  MOE_GRAPH_FITS,
  MOE_GRAPH_DIFFERS,  // The calls would now do something else, such as add to a gradient instead of starting one.
  MOE_GRAPH_STALE,    // It reads a tensor that has since been replaced, so it will never fit again.
} moe_graph_fit;

// Also fails if the device is known to have met a fault, as an optimizer's step does.
moe_graph_fit moe_check_graph(const moe_graph *graph);

// The graph must fit.
bool moe_replay(const moe_graph *graph);

// The same memory, with a version of its own. It hands out a part of a graph's buffer that no replay writes again.
moe_tensor *moe_alias(moe_tensor *contiguous);

// Tells a running capture that the work depends on whether a leaf has a gradient, or that this is about to change.
void moe_capture_leaf(moe_tensor *leaf);

// Fails during a capture. `what` begins the message: "a collective between ranks".
bool moe_check_not_capturing(const char *what);
