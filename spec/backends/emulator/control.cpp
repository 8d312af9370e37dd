// The tests' controls and counters, and the report of a broken rule.
#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>

#include "internal.h"

namespace emu {
namespace {

struct Schedule {
  Order order = Order::kForward;
  std::minstd_rand random;

  explicit Schedule(const char *name) {
    if (!name || !*name || !strcmp(name, "forward")) return;
    order = strcmp(name, "reverse") ? Order::kRandom : Order::kReverse;
    char *end;
    long seed = strtol(name, &end, 10);
    if (order == Order::kRandom && (*end || seed < 1))
      fail("the order is \"%s\", but must be forward, reverse or a positive seed", name);
    random.seed(seed);
  }
} schedule(getenv("CUDA_EMU_ORDER"));

std::string omitted_file;
int omitted_line;

}  // namespace

void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("cuda-emu: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  va_end(arguments);
  abort();
}

// The error is a function of the value, so runs repeat. Integers and short fractions, such as exp(0), stay exact.
float approximate(float exact) {
  uint32_t bits = __float_as_uint(exact);
  if (!acts_as_gpu || !std::isnormal(exact) || exact == rintf(exact) || bits % 4096 == 0) return exact;
  return __uint_as_float(bits + (bits * 2654435761u >> 16) % 3 - 1);
}

Order order() { return schedule.order; }

void arrange(unsigned *items, unsigned count) {
  std::iota(items, items + count, 0);
  if (order() == Order::kReverse) std::reverse(items, items + count);
  if (order() == Order::kRandom) std::shuffle(items, items + count, schedule.random);
}

bool is_omitted(SourceLine where) {
  if (where.line != omitted_line) return false;
  size_t length = strlen(where.file);
  return length >= omitted_file.size() && omitted_file == where.file + length - omitted_file.size();
}

}  // namespace emu

long cuda_emu_host_syncs(void) { return emu::host_syncs; }
long cuda_emu_launches(void) { return emu::launches; }
long cuda_emu_blocks(void) { return emu::launched_blocks; }
long cuda_emu_blas_calls(void) { return emu::blas_calls; }
long cuda_emu_allocations(void) { return emu::allocations; }
long cuda_emu_resources(void) { return emu::resources; }
void cuda_emu_skip_bulk(bool on) { emu::skips_bulk = on; }
void cuda_emu_set_blas_time(long ms) { emu::blas_ms = ms; }
void cuda_emu_set_order(const char *order) { emu::schedule = emu::Schedule(order); }

void cuda_emu_omit(const char *file, int line) {
  emu::omitted_file = file;
  emu::omitted_line = line;
}
