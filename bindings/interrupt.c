// Signals: Ctrl-C as a Lua error at the REPL, and requests to stop, which a training loop asks for between its steps.
#include <signal.h>
#include <stdatomic.h>

#include "binding.h"
#include "moe/job.h"

// ---- Requests to stop. While a program is asking for them, they come before the REPL's Ctrl-C.

static struct {
  const int number;
  struct sigaction before;
} requests[] = {
    {.number = SIGINT}, {.number = SIGTERM}, {.number = SIGUSR1}};  // As lua/moe/distributed/signals.lua names them.

enum { REQUESTS = sizeof requests / sizeof *requests };

// Launchers signal a process and then its group, so one Ctrl-C may arrive twice.
static const double ECHO_SECONDS = 0.2;

static atomic_int requested;  // The first signal, or 0. A library's own threads may be the ones to get it.
static _Atomic double pressed_at;
static bool is_reported;

static void on_request(int number) {
  int none = 0;
  atomic_compare_exchange_strong(&requested, &none, number);
  if (number != SIGINT) return;
  if (pressed_at == 0) {
    pressed_at = moe_seconds();
  } else if (moe_seconds() - pressed_at > ECHO_SECONDS) {
    sigaction(SIGINT, &requests[0].before, NULL);
    (void)raise(SIGINT);
  }
}

// () -> the position in `requests` of the signal that has come, or 0. The handlers are set each time, since luajit sets
// its own for each chunk that it runs.
static int hold_signals(lua_State *L) {
  for (int i = 0; i < REQUESTS; i++) {
    struct sigaction found;
    sigaction(requests[i].number, &(struct sigaction){.sa_handler = on_request, .sa_flags = SA_RESTART}, &found);
    if (found.sa_handler != on_request) requests[i].before = found;
  }
  int position = 0;
  for (int i = 0; i < REQUESTS; i++)
    if (requests[i].number == requested) position = i + 1;
  is_reported = position != 0;
  lua_pushinteger(L, position);
  return 1;
}

// Returns a request that the program has not been told of, or 0.
static int restore_handlers(void) {
  for (int i = 0; i < REQUESTS; i++) {
    struct sigaction found;
    sigaction(requests[i].number, NULL, &found);
    if (found.sa_handler == on_request) sigaction(requests[i].number, &requests[i].before, NULL);
  }
  int number = atomic_exchange(&requested, 0), unheard = is_reported ? 0 : number;
  pressed_at = 0;
  is_reported = false;
  return unheard;
}

static int release_signals(lua_State *L) {
  int unheard = restore_handlers();
  if (unheard) (void)raise(unheard);
  return 0;
}

// ---- The REPL's Ctrl-C. The error waits for a line outside the library, so that a step or a save is never left half
// done, and comes again on each such line, so that a pcall cannot swallow it. A second Ctrl-C does not wait.

static lua_State *watched;
static volatile sig_atomic_t presses;

static void raise_interrupt(lua_State *L, lua_Debug *frame) {
  if (presses < 2 && lua_getinfo(L, "S", frame) && is_library_source(L, frame->source)) return;
  presses = 1;
  lua_pushliteral(L, "interrupted");
  lua_error(L);
}

static void on_signal(int number) {
  presses++;
  lua_sethook(watched, raise_interrupt, LUA_MASKCOUNT, 1);  // NOLINT: Lua allows this one call in a handler.
}

// (on). Either way it forgets an earlier Ctrl-C, and releases the signals that a statement has held. Compiled traces
// call no hooks, so the JIT has to be off.
static int catch_interrupts(lua_State *L) {
  static struct sigaction before;
  static int watched_reference;
  bool on = opt_flag(L, 1, false);
  int unheard = restore_handlers();
  if (unheard && unheard != SIGINT) (void)raise(unheard);
  if (on && !watched) {
    lua_pushthread(L);
    watched_reference = luaL_ref(L, LUA_REGISTRYINDEX);
    watched = L;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, &before);
  } else if (!on && watched) {
    sigaction(SIGINT, &before, NULL);
    luaL_unref(L, LUA_REGISTRYINDEX, watched_reference);
    watched = NULL;
  }
  if (presses) lua_sethook(L, NULL, 0, 0);
  presses = 0;
  return 0;
}

void open_interrupt(lua_State *L) {
  static const binding functions[] = {
      {"hold_signals", hold_signals, 0},
      {"release_signals", release_signals, 0},
      {"catch_interrupts", catch_interrupts, 0},
      {0},
  };
  set_bindings(L, functions);
}
