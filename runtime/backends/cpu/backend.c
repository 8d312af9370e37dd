// The table, filled in for this processor and the environment's settings.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu.h"

static cpu_device device;
bool cpu_uses_bfloat16, cpu_uses_byte_dot;
cpu_amx_mode cpu_amx;
static char settings_error[160];  // Why `open` fails, if it does.

static int device_count(void) { return 1; }

static moe_result open_device(moe_stream *stream) {
  stream->state = &device;
  stream->capacity = cpu_usable_memory();
  return *settings_error ? settings_error : NULL;
}

static moe_result copy(moe_stream *stream, void *to, const void *from, size_t bytes) {
  if (bytes) memcpy(to, from, bytes);
  return NULL;
}

static moe_result synchronize(moe_stream *stream) { return NULL; }

static moe_fault take_fault(moe_stream *stream) {
  moe_fault taken = device.fault;
  device.fault = (moe_fault){MOE_FAULT_NONE, 0, 0};
  return taken;
}

#define TABLE_ENTRY(name, arguments) .name = cpu_##name,

static moe_backend backend = {
    .is_host = true,
    .device_count = device_count,
    .open = open_device,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .poison_block = cpu_poison_block,
    .upload = copy,
    .download = copy,
    .read_file = cpu_read_file,
    .synchronize = synchronize,
    .take_fault = take_fault,
    MOE_SCALAR_KERNELS(TABLE_ENTRY)  // `configure` adds the others.
};

// An empty variable counts as unset.
static const char *setting(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

typedef struct {
  const char *name;
  void (*install)(moe_backend *);
  const char *choices;  // What a processor offers when this is its best.
  bool has_pairs;       // Whether it multiplies bfloat16 with the processor's instructions, and not an imitation.
} instruction_set;

// Each one needs all that the one before it does.
static const instruction_set instruction_sets[] = {
#ifdef __aarch64__
    {"portable", cpu_install_portable, "portable", true},
#else
    {"portable", cpu_install_portable, "portable", false},
#endif
#ifdef __x86_64__
    {"avx2", cpu_install_avx2, "portable or avx2", false},
    {"avx512", cpu_install_avx512, "portable, avx2 or avx512", true},
#endif
};

static int best_instruction_set(void) {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

static const instruction_set *choose_instruction_set(void) {
  const instruction_set *best = &instruction_sets[best_instruction_set()];
  const char *wanted = setting("MOE_CPU_ISA");
  if (!wanted) return best;
  for (const instruction_set *set = instruction_sets; set <= best; set++)
    if (strcmp(wanted, set->name) == 0) return set;
  (void)snprintf(settings_error, sizeof settings_error, "MOE_CPU_ISA is '%.40s', but on this processor it must be %s",
                 wanted, best->choices);
  return best;
}

static bool choose_bfloat16(const instruction_set *set) {
  const char *wanted = setting("MOE_CPU_BFLOAT16");
  const bool is_possible = !set->has_pairs || cpu_has_bfloat16();
  if (!wanted) return set->has_pairs && is_possible;
  if (strcmp(wanted, "0") == 0) return false;
  if (strcmp(wanted, "1") == 0 && is_possible) return true;
  (void)snprintf(settings_error, sizeof settings_error, "MOE_CPU_BFLOAT16 is '%.40s', but here it must be %s", wanted,
                 is_possible ? "0 or 1" : "0");
  return false;
}

static bool amx_works(const instruction_set *set) {
#ifdef __x86_64__
  return set->has_pairs && cpu_request_amx() && cpu_amx_agrees();
#else
  return false;
#endif
}

static cpu_amx_mode choose_amx(const instruction_set *set) {
  const char *wanted = setting("MOE_CPU_AMX");
  if (wanted && strcmp(wanted, "0") == 0) return CPU_AMX_OFF;
  if (wanted && strcmp(wanted, "imitate") == 0 && cpu_uses_bfloat16) return CPU_AMX_IMITATED;
  const bool works = cpu_uses_bfloat16 && amx_works(set);
  if (wanted && !(works && strcmp(wanted, "1") == 0))
    (void)snprintf(settings_error, sizeof settings_error, "MOE_CPU_AMX is '%.40s', but here it must be 0%s", wanted,
                   works               ? ", 1 or imitate"
                   : cpu_uses_bfloat16 ? " or imitate"
                                       : "");
  return works ? CPU_AMX_NATIVE : CPU_AMX_OFF;
}

static int choose_threads(int cores) {
  const char *wanted = setting("MOE_THREADS");
  if (!wanted) return cores;
  char *end = NULL;
  long threads = strtol(wanted, &end, 10);
  if (!*end && threads >= 1 && threads <= CPU_MAX_THREADS) return (int)threads;
  (void)snprintf(settings_error, sizeof settings_error,
                 "MOE_THREADS is '%.40s', but must be a whole number from 1 to %d", wanted, CPU_MAX_THREADS);
  return cores;
}

static void configure(void) {
  const char *poison = setting("MOE_POISON");
  device.poison = poison && strcmp(poison, "0") != 0;
  const instruction_set *set = choose_instruction_set();
  set->install(&backend);
  cpu_uses_bfloat16 = choose_bfloat16(set);
  cpu_uses_byte_dot = cpu_has_byte_dot();
  cpu_amx = choose_amx(set);
  int cores = cpu_usable_cores();
  cpu_pool_configure(choose_threads(cores), cores);
}

const moe_backend *moe_cpu_backend(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, configure);
  return &backend;
}
