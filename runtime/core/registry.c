#include "moe/registry.h"

static const moe_operation *operations;

const moe_operation *moe_operations(void) { return operations; }

void moe_register_operation(moe_operation *operation) {
  operation->next = operations;
  operations = operation;
}
