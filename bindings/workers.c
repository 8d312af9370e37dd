// Forked copies of this process, for work in Lua that is to use every core. A message is a list of strings.
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "binding.h"
#include "core/threads.h"

#define CHANNEL "moe.Channel"

typedef struct {
  moe_object object;
  int socket;
  pid_t worker;  // 0 at a worker's own end, and once it has ended.
} channel;

// Returns the status of `waitpid`. A worker holds nothing that needs an orderly end.
static int end_worker(channel *c) {
  int status = 0;
  if (c->worker <= 0) return status;
  close(c->socket);
  kill(c->worker, SIGKILL);
  while (waitpid(c->worker, &status, 0) < 0 && errno == EINTR) continue;
  *c = (channel){c->object, -1, 0};
  return status;
}

static void destroy_channel(void *object) { end_worker(object); }

// A worker ends when its parent's end of the channel closes. It keeps no other file open, so it holds no lock.
static void become_worker(int socket) {
  (void)signal(SIGINT, SIG_IGN);
  (void)signal(SIGTERM, SIG_DFL);
  for (int other = STDERR_FILENO + 1; other < socket; other++) close(other);
  closefrom(socket > STDERR_FILENO ? socket + 1 : STDERR_FILENO + 1);
}

// () -> a channel to the other process, and whether this is the new one
static int fork_worker(lua_State *L) {
  channel *c = moe_object_new(sizeof *c, destroy_channel);
  int sockets[2];
  if (!MOE_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0, "cannot start a worker: %s",
                 strerror(errno)))
    return 0;
  push_object(L, CHANNEL, c);
  c->worker = fork();
  if (!MOE_CHECK(c->worker >= 0, "cannot start a worker: %s", strerror(errno))) close(sockets[0]);
  c->socket = sockets[c->worker == 0];
  close(sockets[c->worker != 0]);
  if (c->worker == 0) become_worker(c->socket);
  lua_pushboolean(L, c->worker == 0);
  return 2;
}

static int exit_worker(lua_State *L) { _exit(0); }

static bool transfer(const channel *c, void *data, size_t bytes, bool is_sent) {
  for (char *at = data, *end = at + bytes; at < end;) {
    size_t left = (size_t)(end - at);
    ssize_t done = is_sent ? send(c->socket, at, left, MSG_NOSIGNAL) : recv(c->socket, at, left, 0);
    if (done == 0 || (done < 0 && errno != EINTR)) return false;
    if (done > 0) at += done;
  }
  return true;
}

// (channel, strings) -> false if the other process has ended
static int send_message(lua_State *L) {
  const channel *c = arg_object(L, 1, CHANNEL);
  size_t count = (size_t)arg_length(L, 2);
  bool is_sent = !moe_failed() && transfer(c, &count, sizeof count, true);
  for (int i = 1; is_sent && i <= (int)count; i++) {
    size_t length = 0;
    lua_rawgeti(L, 2, i);
    const char *bytes = arg_bytes(L, lua_gettop(L), &length);
    is_sent = !moe_failed() && transfer(c, &length, sizeof length, true) && transfer(c, (void *)bytes, length, true);
    lua_pop(L, 1);
  }
  lua_pushboolean(L, is_sent);
  return 1;
}

// (channel) -> strings; or nothing if the other process has ended
static int receive_message(lua_State *L) {
  const channel *c = arg_object(L, 1, CHANNEL);
  size_t count, length;
  if (!c || !transfer(c, &count, sizeof count, false)) return 0;
  lua_newtable(L);
  for (int i = 1; i <= (int)count; i++) {
    char *bytes = transfer(c, &length, sizeof length, false) ? moe_temporary(length + 1, 1) : NULL;
    if (!bytes || !transfer(c, bytes, length, false)) return 0;
    lua_pushlstring(L, bytes, length);
    lua_rawseti(L, -2, i);
  }
  return 1;
}

// (channel) -> how its worker has ended
static int close_channel(lua_State *L) {
  channel *c = arg_object(L, 1, CHANNEL);
  int status = c ? end_worker(c) : 0;
  lua_pushstring(L, WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "Exited");
  return 1;
}

// (channels) -> the position of one that has a message or has ended; or nothing after a signal
static int wait_for_message(lua_State *L) {
  int count = arg_length(L, 1);
  if (!MOE_CHECK(count > 0, "there is no worker to wait for")) return 0;
  struct pollfd *watched = moe_temporary((size_t)count + 1, sizeof *watched);
  for (int i = 0; i < count && !moe_failed(); i++) {
    lua_rawgeti(L, 1, i + 1);
    const channel *c = arg_object(L, lua_gettop(L), CHANNEL);
    if (c) watched[i] = (struct pollfd){.fd = c->socket, .events = POLLIN};
    lua_pop(L, 1);
  }
  if (!MOE_CHECK(poll(watched, (nfds_t)count, -1) >= 0 || errno == EINTR, "%s", strerror(errno))) return 0;
  for (int i = 0; i < count; i++)
    if (watched[i].revents) {
      lua_pushinteger(L, i + 1);
      return 1;
    }
  return 0;
}

static int cpu_threads(lua_State *L) {
  lua_pushinteger(L, moe_cpu_threads());
  return 1;
}

void open_workers(lua_State *L) {
  static const binding methods[] = {
      {"send", send_message, 0}, {"receive", receive_message, 0}, {"close", close_channel, 0}, {0}};
  static const binding functions[] = {
      {"fork_worker", fork_worker, 0},
      {"exit_worker", exit_worker, 0},
      {"wait_for_message", wait_for_message, 0},
      {"cpu_threads", cpu_threads, 0},
      {0},
  };
  define_type(L, CHANNEL, "Channel", methods);
  set_bindings(L, functions);
}
