// Which pages of a mapped file are resident. Each takes a run of bytes within a mapping.
#pragma once
#include <stdbool.h>
#include <stddef.h>

// Reading a page makes the system map its neighbours too, up to a huge page's worth, but never beyond a region. So a
// window is a region of its own. Opening one also has the system start to read it.
void moe_open_window(const char *start, size_t bytes);

// Gives up its pages, but for a first or a last one that it shares with a window that stays open.
void moe_close_window(const char *start, size_t bytes, bool shares_first, bool shares_last);

// Makes them resident. A file that has been cut since is a failure here, and not a bus fault in a kernel.
bool moe_populate_bytes(const char *start, size_t bytes);
