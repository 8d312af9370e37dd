// A C program on the runtime alone, through its public headers. It prints what is wrong, and otherwise nothing.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "moe/moe.h"
#include "moe/philox.h"

static int failures;

static void expect(bool holds, const char *what) {
  if (!holds) failures += puts(what) >= 0;
}

static void fits_a_line(moe_device *cpu) {
  moe_tensor *x = moe_from_host((const float[]){1, 2, 3}, MOE_SHAPE(3, 1), MOE_FLOAT32, cpu);
  moe_tensor *weight = moe_parameter_from(moe_zeros(MOE_SHAPE(1, 1), MOE_FLOAT32, cpu));
  moe_parameter_group group = {
      .members = &(moe_optimized){.parameter = weight},
      .count = 1,
      .settings = {.rule = MOE_SGD},
      .lr = moe_full(MOE_SCALAR_SHAPE, moe_number(0.1), MOE_FLOAT32, cpu),
  };
  moe_step_request request = {.groups = &group, .group_count = 1, .max_norm = INFINITY};
  request.step = moe_zeros(MOE_SCALAR_SHAPE, MOE_INT64, cpu);
  request.skipped = moe_clone(request.step);
  for (int step = 0; step < 20; step++) {
    moe_scope scope = moe_scope_open();
    moe_tensor *error = moe_sub(moe_linear(x, weight, NULL), moe_mul(x, moe_number(3)));
    moe_tensor *loss = moe_mean(moe_mul(error, error), MOE_ALL_DIMS, false);
    moe_set_grad(weight, NULL);
    moe_backward(&loss, NULL, 1, false);
    moe_optimizer_step(request);
    moe_scope_close(scope);
  }
  float derivative = 0;
  expect(moe_to_host(weight, &derivative) && fabsf(derivative - 3) < 1e-4f, "SGD did not find the derivative");
}

static void keeps_the_first_failure(moe_device *cpu) {
  moe_tensor *a = moe_zeros(MOE_SHAPE(2, 3), MOE_FLOAT32, cpu);
  const char *message;
  expect(!moe_softmax(MOE_SOFTMAX, moe_add(moe_matmul(a, a), a), 5), "a failed call gave a result");
  expect(moe_take_status(&message) == MOE_INVALID && strstr(message, "[2, 3] and [2, 3]"), "the first failure is lost");
  expect(moe_add(a, a) && !moe_failed(), "the call after a failure does not work");
}

int main(void) {
  // The known answer for a key and a counter of zeros, published with the generator.
  const uint32_t known[] = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
  moe_philox_block block = moe_philox(0, 0);
  expect(memcmp(block.word, known, sizeof known) == 0, "the generator is not Philox4x32-10");

  moe_scope scope = moe_scope_open();
  fits_a_line(moe_device_named("cpu"));
  keeps_the_first_failure(moe_device_named("cpu"));
  moe_scope_close(scope);
  expect(moe_memory_used() == 0, "closing the scope left memory in use");
  return failures > 0;
}
