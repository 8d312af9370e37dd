// Graphs on the host. See moe/graph.h.
#pragma once
#include "moe/graph.h"

// As moe_begin_capture, for a host. It serves steps of generation, and `moe_can_capture` stays false: it refuses an
// optimizer's step, and the graph keeps every tensor that the calls made.
bool moe_begin_host_capture(moe_device *device);
