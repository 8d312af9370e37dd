// The bytes of a file that may be compressed with gzip, zstd, xz or bzip2, whatever its name.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct moe_unpacker moe_unpacker;

moe_unpacker *moe_unpacker_open(const char *path);
void moe_unpacker_close(moe_unpacker *unpacker);  // Accepts NULL.

// Fills `bytes`, unless the file ends or fails first, and returns how many it has read.
size_t moe_unpack(moe_unpacker *unpacker, char *bytes, size_t room);

// How many bytes of the file itself have been read.
int64_t moe_unpacker_offset(const moe_unpacker *unpacker);
