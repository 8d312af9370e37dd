// After an abort, Open MPI's launcher waits for each machine to answer, and its daemons wait for the launcher. Over a
// link that is down that takes as long as TCP keeps trying. So a rank that ends a job on several machines leaves a
// watchdog, which ends the launcher or daemon on this machine if that has not ended by itself.
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

enum { GRACE_SECONDS = 10, LAST_GRACE_SECONDS = 2, POLLS_PER_SECOND = 100, MAX_DESCRIPTORS = 1 << 16 };

// Gives an empty text for a file that cannot be read.
static void read_file(const char *path, char *text, size_t size) {
  int file = open(path, O_RDONLY | O_CLOEXEC);
  ssize_t length = file < 0 ? 0 : read(file, text, size - 1);
  text[length > 0 ? length : 0] = 0;
  if (file >= 0) close(file);
}

// The nearest ancestor that is Open MPI's launcher or daemon, or 0. Other launchers, such as srun, clean up themselves.
static pid_t find_launcher(void) {
  static const char *const names[] = {"(mpirun", "(mpiexec", "(orterun)", "(orted)"};
  char path[64], status[128];
  for (pid_t process = getppid(); process > 1;) {
    snprintf(path, sizeof path, "/proc/%d/stat", process);
    read_file(path, status, sizeof status);  // "ID (NAME) STATE PARENT ..."
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
      if (strstr(status, names[i])) return process;
    const char *after_name = strrchr(status, ')');
    process = after_name ? (pid_t)strtol(after_name + strlen(") S"), NULL, 10) : 0;
  }
  return 0;
}

static bool ends_within(pid_t process, int seconds) {
  for (int poll = 0; poll < seconds * POLLS_PER_SECOND; poll++) {
    if (kill(process, 0) != 0) return true;
    nanosleep(&(struct timespec){.tv_nsec = 1000000000 / POLLS_PER_SECOND}, NULL);
  }
  return false;
}

// These are ranks and remote shells. Each leads a process group, which holds what it has started.
static void kill_children(const char *list_path) {
  static char list[1 << 16];
  read_file(list_path, list, sizeof list);
  pid_t child = 0;
  for (char *at = list; (child = (pid_t)strtol(at, &at, 10)) > 1;)
    if (kill(-child, SIGKILL) != 0) kill(child, SIGKILL);
}

static _Noreturn void watch(pid_t launcher, const char *children_path) {
  for (int file = 0; file < MAX_DESCRIPTORS; file++) close(file);  // The launcher waits until the rank's pipes close.
  if (!ends_within(launcher, GRACE_SECONDS)) kill_children(children_path);
  if (!ends_within(launcher, LAST_GRACE_SECONDS)) kill(launcher, SIGKILL);
  _exit(0);
}

void start_watchdog(void) {
  const char *here = getenv("OMPI_COMM_WORLD_LOCAL_SIZE"), *in_all = getenv("OMPI_COMM_WORLD_SIZE");
  pid_t launcher = here && in_all && strcmp(here, in_all) != 0 ? find_launcher() : 0;
  char children[64];
  snprintf(children, sizeof children, "/proc/%d/task/%d/children", launcher, launcher);
  if (!launcher) return;
  pid_t watchdog = fork();
  if (watchdog == 0) watch(launcher, children);
  // The launcher kills this rank's process group, perhaps before the child has run at all. So the parent takes it out.
  if (watchdog > 0) setpgid(watchdog, watchdog);
}
