// The emulated side of the back end's ptx_tf32.cuh, which says what each function does.
#pragma once
#include "emulator/device.h"

// The hardware ignores the last 13 bits, so they are left as they fall.
inline uint32_t round_to_tf32(float value) { return __float_as_uint(value) + (isfinite(value) ? 0x1000 : 0); }

void mma_m16n8k8_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
