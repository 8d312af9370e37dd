// What an operation that writes in place owes to the snapshots of moe/autograd.h.
#pragma once
#include "core/pool.h"

// Copies the storage's contents if a snapshot still needs them. Call it before they are overwritten.
bool moe_prepare_write(moe_storage *storage);
