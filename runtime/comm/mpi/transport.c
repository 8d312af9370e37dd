// The MPI transport: its communicators, its requests, and the thread that keeps them going. MPI moves data only while
// it is being called, so without that thread nothing would overlap.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wanted = PTHREAD_COND_INITIALIZER;
static bool has_thread, carrying_on;

static moe_host_comm *comms;
static moe_request *under_way;  // The oldest first.
static uint32_t epoch;

static void nap(long microseconds) { nanosleep(&(struct timespec){.tv_nsec = 1000 * microseconds}, NULL); }

// Signals are left to the program's own threads.
static bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = pthread_create(thread, NULL, run, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return started;
}

// ---- Communicators

static moe_result new_comm(MPI_Comm communicator, const int *members, moe_host_comm **made) {
  int rank, size;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &size);
  moe_host_comm *comm = calloc(1, sizeof *comm + (size_t)size * sizeof(peer));
  if (!comm) return "out of host memory";
  *comm = (moe_host_comm){communicator, rank, size, comms};
  for (int i = 0; i < size; i++) comm->peers[i].world_rank = members ? members[i] : i;
  *made = comms = comm;
  return NULL;
}

static atomic_bool has_started;

static void *watch_start(void *timeout) {
  enum { NAPS_PER_SECOND = 200 };
  const double seconds = *(const double *)timeout;
  for (int64_t naps = 0; !atomic_load(&has_started); naps++, nap(1000000 / NAPS_PER_SECOND))
    if ((double)naps > seconds * NAPS_PER_SECOND) {
      (void)fprintf(stderr, "luamoe: a rank has not called moe.parallel.init after %g s\n", seconds);
      start_watchdog();
      _exit(1);
    }
  return NULL;
}

static moe_result open_world(double timeout, moe_host_comm **world, int *rank, int *size) {
  int is_started = 0;
  MPI_Initialized(&is_started);
  if (is_started) return "something else in this process has started MPI, which can start only once";
  pthread_t watcher;
  bool is_watched = start_thread(&watcher, watch_start, &timeout);
  int threading, error = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading);
  atomic_store(&has_started, true);
  if (is_watched) pthread_join(watcher, NULL);
  if (error) return error_text(error);
  if (threading < MPI_THREAD_SERIALIZED) return "this MPI was built without support for threads";
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, size);
  return new_comm(MPI_COMM_WORLD, NULL, world);
}

static moe_result split(moe_host_comm *parent, const int *members, int size, moe_host_comm **part) {
  MPI_Comm communicator;
  pthread_mutex_lock(&lock);
  int error = MPI_Comm_split(parent->handle, size > 1 ? members[0] : MPI_UNDEFINED, parent->rank, &communicator);
  moe_result result = error ? error_text(error) : size > 1 ? new_comm(communicator, members, part) : NULL;
  pthread_mutex_unlock(&lock);
  return result;
}

// ---- Requests

static bool is_next_to_agree(const moe_request *request) {
  for (const moe_request *older = under_way; older != request; older = older->next)
    if (older->comm == request->comm && older->progress.stage == MOE_AWAITING_RANKS) return false;
  return request->progress.stage == MOE_AWAITING_RANKS;
}

// Returns whether data is on its way.
static bool advance(void) {
  bool moving = false;
  all_control_sent();
  for (moe_request **place = &under_way; *place;) {
    moe_request *request = *place;
    if (is_next_to_agree(request) && hear_ranks(request)) start_moving(request);
    if (request->progress.stage == MOE_MOVING) keep_moving(request);
    moving = moving || request->progress.stage == MOE_MOVING;
    if (request->progress.stage >= MOE_DONE)
      *place = request->next;
    else
      place = &request->next;
  }
  return moving;
}

static moe_request *start(moe_host_comm *comm, const moe_call_descriptor *descriptor, const moe_transfer *transfer) {
  moe_request *request = calloc(1, sizeof *request + (size_t)comm->size * sizeof(bool));
  if (!request) return NULL;
  request->comm = comm;
  request->descriptor = *descriptor;
  request->transfer = transfer;
  request->progress = (moe_progress){.wants_grad = descriptor->wants_grad, .epoch = epoch, .cause = request->cause};
  request->heard[comm->rank] = true;
  pthread_mutex_lock(&lock);
  request->control_number = send_control(comm, CALLS, epoch, descriptor);
  if (!request->control_number) refuse(request, "MPI could not reach the other ranks");
  moe_request **end = &under_way;
  while (*end) end = &(*end)->next;
  *end = request;
  pthread_mutex_unlock(&lock);
  return request;
}

static moe_progress poll_request(moe_request *request) {
  pthread_mutex_lock(&lock);
  advance();
  moe_progress progress = request->progress;
  pthread_mutex_unlock(&lock);
  return progress;
}

static bool has_heard(const moe_request *request, int rank) {
  pthread_mutex_lock(&lock);
  bool heard = request->heard[rank];
  pthread_mutex_unlock(&lock);
  return heard;
}

static void release(moe_request *request) {
  free(request->parts);
  free(request);
}

// ---- The thread. It sleeps between polls, since it shares its core with the arithmetic.

static void *drive(void *unused) {
  for (;;) {
    pthread_mutex_lock(&lock);
    while (!carrying_on) pthread_cond_wait(&wanted, &lock);
    bool moving = advance();
    carrying_on = under_way || !all_control_sent();
    pthread_mutex_unlock(&lock);
    nap(moving ? 20 : 200);
  }
  return NULL;
}

// If there can be no thread, requests still advance whenever one is polled.
static void run_progress_thread(void) {
  pthread_t thread;
  has_thread = has_thread || (start_thread(&thread, drive, NULL) && pthread_detach(thread) == 0);
  pthread_mutex_lock(&lock);
  carrying_on = true;
  pthread_mutex_unlock(&lock);
  pthread_cond_signal(&wanted);
}

// ---- Giving up, and ending

static void tell_everyone(control_kind kind, const char *text) {
  moe_call_descriptor descriptor = {0};
  snprintf(descriptor.text, sizeof descriptor.text, "%s", text);
  for (moe_host_comm *comm = comms; comm; comm = comm->next) send_control(comm, kind, epoch, &descriptor);
}

static void abandon(const char *cause) {
  pthread_mutex_lock(&lock);
  tell_everyone(ABANDONS, cause);
  epoch++;
  bool is_told = all_control_sent();
  pthread_mutex_unlock(&lock);
  if (!is_told) run_progress_thread();
}

static uint32_t current_epoch(void) { return epoch; }

// MPI_Finalize would wait for the other ranks while they wait for this one, so it comes only after they all have ended.
// The lock is kept, which stops the thread for good.
static void close_world(int exit_status) {
  pthread_mutex_lock(&lock);
  if (exit_status != 0) {
    start_watchdog();
    MPI_Abort(MPI_COMM_WORLD, exit_status);
  }
  tell_everyone(ENDS, "");
  for (bool alone = false; !alone; nap(alone ? 0 : 1000)) {
    advance();
    alone = !under_way && all_control_sent();
    for (moe_host_comm *comm = comms; comm && !under_way; comm = comm->next) alone &= all_have_ended(comm);
  }
  MPI_Finalize();
}

const moe_host_transport *moe_mpi_entry(int version) {
  static const moe_host_transport table = {
      .open = open_world,
      .split = split,
      .start = start,
      .poll = poll_request,
      .has_heard = has_heard,
      .run_progress_thread = run_progress_thread,
      .release = release,
      .abandon = abandon,
      .epoch = current_epoch,
      .close = close_world,
  };
  return version == MOE_BACKEND_VERSION ? &table : NULL;
}
