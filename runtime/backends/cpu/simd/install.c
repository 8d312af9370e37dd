// Puts this instruction set's kernels in the table.
#include "kernels.h"

#define INSTALL(name, arguments) backend->name = cpu_##name;

void cpu_install(moe_backend *backend) {
  MOE_VECTOR_KERNELS(INSTALL)
  backend->quantize = cpu_quantize;
}
