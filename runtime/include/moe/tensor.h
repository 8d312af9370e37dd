// A tensor is a strided view of a storage. In C, dimensions and positions count from 0.
#pragma once
#include "moe/device.h"
#include "moe/dtype.h"
#include "moe/object.h"

typedef struct {
  int ndim;
  int64_t size[MOE_MAX_DIMS];
} moe_shape;

#define MOE_SHAPE(...) ((moe_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define MOE_SCALAR_SHAPE ((moe_shape){0})

// The most elements in a tensor, even a broadcast one. Counts and offsets stay exact as doubles.
#define MOE_MAX_ELEMENTS ((int64_t)1 << 48)

int64_t moe_shape_count(moe_shape shape);
bool moe_same_shape(moe_shape a, moe_shape b);
bool moe_check_shape(moe_shape shape);
const char *moe_shape_text(moe_shape shape);  // "[2, 3]", in one of a few buffers that take turns.

// Where a parameter lies in the whole model. Dimension `dim` of a tensor of shape `whole` is cut into `blocks` equal
// blocks, and the parameter is the same run of each, from position `first` on; or else it is the positions `ids`.
typedef struct {
  moe_shape whole;
  int dim;
  int64_t first, blocks;
  struct moe_tensor *ids;      // int64, on the CPU; or NULL.
  struct moe_group *replicas;  // The ranks that hold the same part. NULL means all.
  // Where `dim` is not the first dimension, that one may be cut too: the parameter has `length` of its positions, from
  // `first` on, or else the positions `ids`. A length of 0 means all of them.
  struct {
    int64_t first, length;
    struct moe_tensor *ids;
  } rows;
} moe_placement;

// Read these fields freely; change them only through functions.
typedef struct moe_tensor {
  moe_object object;
  struct moe_storage *storage;  // NULL for a number (see moe_number).
  moe_device *device;
  moe_dtype dtype;
  moe_shape shape;
  int64_t strides[MOE_MAX_DIMS], offset;  // In elements, and never negative.
  double real;                            // A number's value.
  int64_t integer;

  bool requires_grad;
  bool is_stacked;        // A table, or an optimizer's state for it, that is some rows of a cached stack of tables.
  struct moe_node *node;  // What computed it, as result number `output`. NULL for a leaf.
  int output;
  // A leaf's gradient, always float32. With `grad_ids` [n] it is a list of rows [n, ...], in which ids may repeat.
  struct moe_tensor *grad, *grad_ids;
  struct moe_grad_state *grad_state;  // Private to autograd, and NULL until it has needed one.
  moe_placement *placement;           // Only a parameter has one, and the optimizer's state for it.
} moe_tensor;

moe_tensor *moe_empty(moe_shape shape, moe_dtype dtype, moe_device *device);

// A constant for the elementwise operations alone, which hand it to their kernel by value. It takes the type of the
// tensor that it meets, except that a fraction makes integers float32 and an integer makes bools int64.
moe_tensor *moe_number(double value);
moe_tensor *moe_integer(int64_t value);
moe_tensor *moe_boolean(bool value);

// The same elements with no history, to be reshaped by the caller or used as they are.
moe_tensor *moe_detach(const moe_tensor *tensor);

int64_t moe_count(const moe_tensor *tensor);
bool moe_is_contiguous(const moe_tensor *tensor);
uint64_t moe_version(const moe_tensor *tensor);

// The address of the first element on its device; NULL for a NULL tensor.
void *moe_data(const moe_tensor *tensor);

// Between contiguous host memory and a tensor. Reading waits for the device, and reports its fault.
moe_tensor *moe_from_host(const void *host, moe_shape shape, moe_dtype dtype, moe_device *device);
bool moe_to_host(moe_tensor *tensor, void *host);
