// The "reference" device: each kernel as the plainest loop, in double precision. Tests hold the others to it.
#pragma once
#include <math.h>

#include "moe/backend.h"
#include "moe/philox.h"

double load(const void *array, moe_dtype dtype, int64_t index);
void store(void *array, moe_dtype dtype, int64_t index, double value);
int64_t load_integer(const void *array, moe_dtype dtype, int64_t index);
void store_integer(void *array, moe_dtype dtype, int64_t index, int64_t value);
void copy_element(void *to, int64_t to_index, const void *from, int64_t from_index, moe_dtype dtype);

void raise_fault(moe_stream *stream, moe_fault_kind kind, int64_t id, int64_t limit);
bool has_fault(const moe_stream *stream);
double *zeroed_scratch(moe_stream *stream, int64_t count);

double activate(moe_activation activation, double x);
double activation_derivative(moe_activation activation, double x);
double weight_at(moe_projection map, moe_weight_format format, int64_t expert, int64_t output, int64_t input,
                 int64_t inputs);
double dropout_factor(moe_dropout_mask mask, int64_t index);
double row_logsumexp(const void *array, moe_dtype dtype, int64_t first, int64_t size);

#define DECLARE_KERNEL(name, arguments) moe_result reference_##name(moe_stream *, const arguments *);
MOE_KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL
