// What Lua's own library lacks: folders, durable writes, a wall clock and the terminal.
// As with Lua's io, a failure of the system returns nil and a message.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <lualib.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "binding.h"
#include "io/read_into.h"
#include "moe/job.h"

static int wall_clock(lua_State *L) {
  lua_pushnumber(L, moe_seconds());
  return 1;
}

// (descriptor) -> its columns, or nothing if it is no terminal. mpirun gives every rank a pseudo-terminal, even when
// the job's output goes to a file, so ranks use the width that the launcher puts in MOE_COLUMNS.
static int terminal_width(lua_State *L) {
  struct winsize size;
  if (ioctl((int)arg_integer(L, 1), TIOCGWINSZ, &size) != 0) return 0;
  if (moe_this_job().size > 1 && !(size.ws_col = (unsigned short)moe_job_setting("MOE_COLUMNS", 0))) return 0;
  lua_pushinteger(L, size.ws_col ? size.ws_col : 80);
  return 1;
}

// (user?) -> the home folder of that user or of this process's, or nothing if there is no such user
static int home_of(lua_State *L) {
  const struct passwd *entry = lua_isnoneornil(L, 1) ? getpwuid(getuid()) : getpwnam(arg_string(L, 1));
  if (entry) lua_pushstring(L, entry->pw_dir);
  return entry != NULL;
}

// (path) -> "folder", "file", or nothing if it does not exist. Where that cannot be told, it fails.
static int path_kind(lua_State *L) {
  const char *path = arg_string(L, 1);
  struct stat info;
  if (stat(path, &info) != 0) return errno == ENOENT || errno == ENOTDIR ? 0 : luaL_fileresult(L, 0, path);
  lua_pushstring(L, S_ISDIR(info.st_mode) ? "folder" : "file");
  return 1;
}

// (path) -> its bytes, and when it was last changed, in nanoseconds and as text
static int file_info(lua_State *L) {
  const char *path = arg_string(L, 1);
  struct stat info;
  if (stat(path, &info) != 0) return luaL_fileresult(L, 0, path);
  char changed[48];
  snprintf(changed, sizeof changed, "%lld%09ld", (long long)info.st_mtim.tv_sec, info.st_mtim.tv_nsec);
  lua_pushnumber(L, (double)info.st_size);
  lua_pushstring(L, changed);
  return 2;
}

// (path) -> whether it is a device, a pipe or a socket
static int is_special_file(lua_State *L) {
  struct stat info;
  lua_pushboolean(L, stat(arg_string(L, 1), &info) == 0 && !S_ISDIR(info.st_mode) && !S_ISREG(info.st_mode));
  return 1;
}

static int may_write(lua_State *L) {
  const char *path = arg_string(L, 1);
  return luaL_fileresult(L, faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0, path);
}

// (from, to). Some file systems have no permissions to set.
static int copy_permissions(lua_State *L) {
  const char *from = arg_string(L, 1), *to = arg_string(L, 2);
  struct stat info;
  if (stat(from, &info) != 0) return luaL_fileresult(L, 0, from);
  return luaL_fileresult(L, chmod(to, info.st_mode & ALLPERMS) == 0 || errno == EPERM || errno == ENOTSUP, to);
}

// (path) -> what it holds, or nothing if it is no link
static int link_target(lua_State *L) {
  char target[PATH_MAX];
  ssize_t length = readlink(arg_string(L, 1), target, sizeof target);
  if (length <= 0) return 0;
  lua_pushlstring(L, target, (size_t)length);
  return 1;
}

static int real_path(lua_State *L) {
  const char *path = arg_string(L, 1);
  char resolved[PATH_MAX];
  if (!realpath(path, resolved)) return luaL_fileresult(L, 0, path);
  lua_pushstring(L, resolved);
  return 1;
}

static int make_folder(lua_State *L) {
  const char *path = arg_string(L, 1);
  return luaL_fileresult(L, mkdir(path, 0777) == 0, path);
}

static int list_folder(lua_State *L) {
  const char *path = arg_string(L, 1);
  DIR *folder = opendir(path);
  if (!folder) return luaL_fileresult(L, 0, path);
  lua_newtable(L);
  int count = 0;
  for (const struct dirent *entry; errno = 0, (entry = readdir(folder));) {
    if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
    lua_pushstring(L, entry->d_name);
    lua_rawseti(L, -2, ++count);
  }
  int results = errno ? luaL_fileresult(L, 0, path) : 1;
  closedir(folder);
  return results;
}

// Waits until a file, or a folder's list of names, is on the disk. Some file systems sync no folders, and a folder that
// may be written but not read cannot be asked to.
static int sync_path(lua_State *L) {
  const char *path = arg_string(L, 1);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  bool synced = descriptor >= 0 ? fsync(descriptor) == 0 || errno == EINVAL : errno == EACCES;
  int results = luaL_fileresult(L, synced, path);
  if (descriptor >= 0) close(descriptor);
  return results;
}

// Swaps two paths in one step, where the file system can.
static int exchange_paths(lua_State *L) {
  const char *from = arg_string(L, 1), *to = arg_string(L, 2);
  return luaL_fileresult(L, renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_EXCHANGE) == 0, to);
}

// (target, path)
static int link_path(lua_State *L) {
  const char *target = arg_string(L, 1), *path = arg_string(L, 2);
  return luaL_fileresult(L, symlink(target, path) == 0, path);
}

static int arg_descriptor(lua_State *L, int index) {
  FILE **file = luaL_testudata(L, index, LUA_FILEHANDLE);
  if (file && *file) return fileno(*file);
  fail_argument(L, index, "an open file");
  return -1;
}

// (open file, at once). Waits until no other process has locked it, or with `at once` returns false. Closing the file
// unlocks it.
static int lock_file(lua_State *L) {
  int descriptor = arg_descriptor(L, 1), how = LOCK_EX | (opt_flag(L, 2, false) ? LOCK_NB : 0);
  bool locked = flock(descriptor, how) == 0;
  if (locked || errno != EWOULDBLOCK) return luaL_fileresult(L, locked, NULL);
  lua_pushboolean(L, false);
  return 1;
}

// (open file, byte offset, stored type, tensor) -> false, with nothing read, if it would take a conversion
static int read_into(lua_State *L) {
  int descriptor = arg_descriptor(L, 1);
  int64_t offset = arg_integer(L, 2);
  const moe_stored_type *type = moe_stored_type_named(arg_string(L, 3));
  moe_tensor *tensor = arg_tensor(L, 4);
  bool is_direct = moe_can_read_into(tensor, type);
  if (is_direct && !moe_read_into(tensor, descriptor, offset)) return push_problem(L);
  lua_pushboolean(L, is_direct);
  return 1;
}

// (open file) -> false once it has been removed
static int has_name(lua_State *L) {
  struct stat info;
  int descriptor = arg_descriptor(L, 1);
  lua_pushboolean(L, descriptor >= 0 && fstat(descriptor, &info) == 0 && info.st_nlink > 0);
  return 1;
}

// (bytes) -> them in zlib's format
static int deflate_bytes(lua_State *L) {
  size_t length = 0;
  const char *bytes = arg_bytes(L, 1, &length);
  uLongf packed_length = compressBound(length);
  Bytef *packed = moe_temporary(packed_length, 1);
  if (!MOE_CHECK(compress(packed, &packed_length, (const Bytef *)bytes, length) == Z_OK, "zlib has failed")) return 0;
  lua_pushlstring(L, (const char *)packed, packed_length);
  return 1;
}

// (checksum so far, bytes)
static int checksum(lua_State *L) {
  size_t length = 0;
  const char *bytes = arg_bytes(L, 2, &length);
  lua_pushnumber(L, (double)crc32_z((uLong)arg_integer(L, 1), (const Bytef *)bytes, length));
  return 1;
}

// Lua's print ignores a failed write, and so does exit when it flushes.
static void check_output(void) {
  const char *cause = fflush(stdout) != 0 ? strerror(errno) : ferror(stdout) ? "an earlier write has failed" : NULL;
  if (!cause) return;
  fprintf(stderr, "moe: cannot write the standard output: %s\n", cause);
  fflush(NULL);
  _exit(EXIT_FAILURE);
}

void open_system(lua_State *L) {
  static bool checks_output;
  if (!checks_output) checks_output = atexit(check_output) == 0;
  static const binding functions[] = {
      {"clock", wall_clock, 0},
      {"terminal_width", terminal_width, 0},
      {"path_kind", path_kind, 0},
      {"is_special_file", is_special_file, 0},
      {"may_write", may_write, 0},
      {"copy_permissions", copy_permissions, 0},
      {"link_target", link_target, 0},
      {"real_path", real_path, 0},
      {"make_folder", make_folder, 0},
      {"list_folder", list_folder, 0},
      {"sync_path", sync_path, 0},
      {"exchange_paths", exchange_paths, 0},
      {"link_path", link_path, 0},
      {"lock_file", lock_file, 0},
      {"read_into", read_into, 0},
      {"has_name", has_name, 0},
      {"crc32", checksum, 0},
      {"deflate", deflate_bytes, 0},
      {"home_of", home_of, 0},
      {"file_info", file_info, 0},
      {0},
  };
  set_bindings(L, functions);
}
