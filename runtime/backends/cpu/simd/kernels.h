// The kernels that are compiled for each instruction set.
#pragma once
#include "vector.h"

#define DECLARE_KERNEL(name, arguments) moe_result cpu_##name(moe_stream *, const arguments *) PER_ISA(cpu_##name);
MOE_VECTOR_KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL

moe_result cpu_quantize(moe_stream *, const moe_dequantize_args *) PER_ISA(cpu_quantize);

// Attention's form for short sequences, and whether the arguments suit it (attention_short.c).
bool cpu_attention_is_short(const moe_attention_args *) PER_ISA(cpu_attention_is_short);
moe_result cpu_short_attention(moe_stream *, const moe_attention_args *) PER_ISA(cpu_short_attention);
moe_result cpu_short_attention_backward(moe_stream *, const moe_attention_backward_args *)
    PER_ISA(cpu_short_attention_backward);

// The same for decoding (attention_decode.c).
bool cpu_attention_has_few_queries(const moe_attention_args *) PER_ISA(cpu_attention_has_few_queries);
moe_result cpu_decoding_attention(moe_stream *, const moe_attention_args *) PER_ISA(cpu_decoding_attention);

// Dropout of `count` elements whose mask indices start at `index`, on this thread. `out` may be `in` (random.c).
void cpu_drop_run(moe_dropout_mask mask, int64_t index, int64_t count, moe_dtype dtype, const void *in, void *out)
    PER_ISA(cpu_drop_run);
