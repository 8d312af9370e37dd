// Random numbers. A stream is a counter, and each draw takes its next value as the key of a whole tensor of numbers.
// So a result depends on the seed and the order of the calls alone, whatever the device or the thread count.
#pragma once
#include "moe/tensor.h"

typedef enum {
  MOE_STREAM_INITIAL,  // Initial values: one key for each parameter created.
  MOE_STREAM_SHARED,   // The same on every rank.
  MOE_STREAM_LOCAL,    // Dropout and routing noise, which go with a rank's own data.
  MOE_RANDOM_STREAMS,
} moe_random_stream;

typedef struct {
  uint64_t seed;
  uint64_t draws[MOE_RANDOM_STREAMS];
  uint64_t lane;  // The local stream's subsequence, which differs for ranks with different data. A new seed keeps it.
} moe_random_state;

moe_random_state moe_get_random_state(void);
void moe_set_random_state(moe_random_state restored);
void moe_seed(uint64_t seed);

// A key is an int64 scalar. It is counted up on the device, so that a captured step draws afresh on each replay.
moe_tensor *moe_next_key(moe_random_stream stream, moe_device *device);

// A key that depends on `seed` alone, and disturbs no stream.
moe_tensor *moe_key_from_seed(uint64_t seed, moe_device *device);

// These draw on the key's device.
moe_tensor *moe_rand(moe_shape shape, moe_dtype dtype, moe_tensor *key);
moe_tensor *moe_randn(moe_shape shape, moe_dtype dtype, moe_tensor *key);
moe_tensor *moe_randint(int64_t limit, moe_shape shape, moe_dtype dtype, moe_tensor *key);

moe_tensor *moe_dropout(moe_tensor *x, double rate);

typedef struct {
  enum { MOE_INIT_CONSTANT, MOE_INIT_UNIFORM, MOE_INIT_NORMAL } kind;
  float shift, scale;  // shift + scale * a draw from [0, 1) or the standard normal
} moe_initializer;

// A parameter holding `length` positions of each block of its placement. Its values are those of the same elements of
// the whole tensor, and are drawn on first use: never, if it is filled from a file first.
moe_tensor *moe_parameter_new(moe_placement placement, int64_t length, moe_initializer initializer, moe_dtype dtype,
                              moe_device *device);

// A parameter that is the whole of `values`, sharing their memory if they are contiguous.
moe_tensor *moe_parameter_from(moe_tensor *values);

// Gives a leaf another placement, which must suit its shape. Its values stay.
bool moe_place(moe_tensor *leaf, moe_placement placement);

// Changes a leaf's device and type in place, so that whatever refers to it sees the change.
bool moe_move(moe_tensor *leaf, moe_device *device, moe_dtype dtype);
