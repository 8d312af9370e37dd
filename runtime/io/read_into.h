// Reading stored elements straight into a tensor's memory.
#pragma once
#include "moe/files.h"

// Whether the tensor is contiguous, on the CPU, and has its elements just as `type` stores them.
bool moe_can_read_into(const moe_tensor *tensor, const moe_stored_type *type);

// Fills such a tensor from byte `offset` of an open file. It is a copy, so later changes to the file do not reach it.
bool moe_read_into(moe_tensor *tensor, int file, int64_t offset);
