// What the processor can do beyond its vectors.
#include "cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

bool cpu_has_bfloat16(void) { return __builtin_cpu_supports("avx512bf16"); }
bool cpu_has_byte_dot(void) { return __builtin_cpu_supports("avx512vnni"); }

bool cpu_request_amx(void) {
  enum { AMX_BF16_AND_TILE = 1 << 22 | 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & AMX_BF16_AND_TILE) == AMX_BF16_AND_TILE &&
         syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

bool cpu_has_bfloat16(void) { return getauxval(AT_HWCAP2) & HWCAP2_BF16; }
bool cpu_has_byte_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
bool cpu_request_amx(void) { return false; }

#else

bool cpu_has_bfloat16(void) { return false; }
bool cpu_has_byte_dot(void) { return false; }
bool cpu_request_amx(void) { return false; }

#endif
