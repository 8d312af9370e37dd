// require "moe.http": one request at a time, the wait before a retry, and the checksum of a download. It is a module of
// its own, so that only downloading needs libcurl and libcrypto.
#include <ctype.h>
#include <curl/curl.h>
#include <lauxlib.h>
#include <lua.h>
#include <openssl/evp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { URL = 1, HEADERS, TIMEOUT, RECEIVE, RESPONSE };  // Places on the stack.
enum { MAX_SECONDS = 86400, BUFFER_BYTES = 256 << 10 };

// No Lua error may pass through libcurl, so each callback runs under lua_pcall and leaves its error on the stack.
typedef struct {
  lua_State *L;
  CURL *curl;
  const char *bytes;
  size_t length;
  bool raised;
} transfer;

static int note_header(lua_State *L) {
  const transfer *t = lua_touserdata(L, 1);
  const char *colon = memchr(t->bytes, ':', t->length), *end = t->bytes + t->length;
  long status = 0;
  curl_easy_getinfo(t->curl, CURLINFO_RESPONSE_CODE, &status);
  lua_pushinteger(L, status);
  lua_setfield(L, 2, "status");
  if (!colon) return 0;
  lua_getfield(L, 2, "headers");
  luaL_Buffer name;
  luaL_buffinit(L, &name);
  for (const char *c = t->bytes; c < colon; c++) luaL_addchar(&name, tolower((unsigned char)*c));
  luaL_pushresult(&name);
  const char *value = colon + 1;
  while (value < end && isspace((unsigned char)*value)) value++;
  while (value < end && isspace((unsigned char)end[-1])) end--;
  lua_pushlstring(L, value, (size_t)(end - value));
  lua_rawset(L, -3);
  return 0;
}

static int pass_body(lua_State *L) {
  const transfer *t = lua_touserdata(L, 1);
  lua_pushlstring(L, t->bytes, t->length);
  lua_pushvalue(L, 2);
  lua_call(L, 2, 0);
  return 0;
}

// Calls step(t, response, receive).
static size_t protect(lua_CFunction step, transfer *t, const char *bytes, size_t length) {
  t->bytes = bytes;
  t->length = length;
  lua_pushcfunction(t->L, step);
  lua_pushlightuserdata(t->L, t);
  lua_pushvalue(t->L, RESPONSE);
  lua_pushvalue(t->L, RECEIVE);
  t->raised = lua_pcall(t->L, 3, 0, 0) != 0;
  return t->raised ? 0 : length;
}

static size_t on_header(char *bytes, size_t size, size_t count, void *t) {
  return protect(note_header, t, bytes, size * count);
}

static size_t on_body(char *bytes, size_t size, size_t count, void *t) {
  return protect(pass_body, t, bytes, size * count);
}

static void configure(transfer *t, struct curl_slist *headers, long seconds) {
  CURL *curl = t->curl;
  curl_easy_setopt(curl, CURLOPT_URL, lua_tostring(t->L, URL));
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_NOBODY, (long)lua_isnil(t->L, RECEIVE));
  curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "");  // Decodes an answer that is compressed against our wish.
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, seconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, t);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
  // The library, unlike the curl program and the Python clients, reads none of these itself.
  const char *bundles[] = {getenv("SSL_CERT_FILE"), getenv("CURL_CA_BUNDLE"), getenv("REQUESTS_CA_BUNDLE")};
  for (size_t i = 0; i < sizeof bundles / sizeof *bundles; i++)
    if (bundles[i] && *bundles[i]) curl_easy_setopt(curl, CURLOPT_CAINFO, bundles[i]);
  const char *folder = getenv("SSL_CERT_DIR");
  if (folder && *folder) curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
}

static CURLcode perform(transfer *t, long seconds) {
  struct curl_slist *headers = NULL;
  CURLcode code = t->curl ? CURLE_OK : CURLE_FAILED_INIT;
  for (int i = 1; code == CURLE_OK && i <= (int)lua_objlen(t->L, HEADERS); i++) {
    lua_rawgeti(t->L, HEADERS, i);
    struct curl_slist *longer = lua_isstring(t->L, -1) ? curl_slist_append(headers, lua_tostring(t->L, -1)) : NULL;
    lua_pop(t->L, 1);
    headers = longer ? longer : headers;
    code = longer ? CURLE_OK : CURLE_BAD_FUNCTION_ARGUMENT;
  }
  if (code == CURLE_OK) {
    configure(t, headers, seconds);
    code = curl_easy_perform(t->curl);
  }
  curl_slist_free_all(headers);
  return code;
}

// (url, headers, timeout, receive?) -> response; or nil and the cause. Without `receive` it is a HEAD request.
static int request(lua_State *L) {
  luaL_checkstring(L, URL);
  luaL_checktype(L, HEADERS, LUA_TTABLE);
  double timeout = luaL_checknumber(L, TIMEOUT);
  lua_settop(L, RECEIVE);
  lua_newtable(L);
  lua_newtable(L);
  lua_setfield(L, RESPONSE, "headers");

  transfer t = {.L = L, .curl = curl_easy_init()};
  CURLcode code = perform(&t, timeout >= 1 ? (timeout < MAX_SECONDS ? (long)timeout : MAX_SECONDS) : 1);
  const char *location = NULL;
  if (code == CURLE_OK && curl_easy_getinfo(t.curl, CURLINFO_REDIRECT_URL, &location) == CURLE_OK && location) {
    lua_pushstring(L, location);
    lua_setfield(L, RESPONSE, "location");
  }
  curl_easy_cleanup(t.curl);
  if (t.raised) return lua_error(L);
  if (code == CURLE_OK) return 1;
  lua_pushnil(L);
  lua_pushstring(L, curl_easy_strerror(code));
  return 2;
}

// (seconds). A signal ends the wait, so that Ctrl-C is not kept waiting.
static int wait_for(lua_State *L) {
  double seconds = luaL_checknumber(L, 1);
  luaL_argcheck(L, seconds >= 0 && seconds <= MAX_SECONDS, 1, "not from 0 to a day");
  time_t whole = (time_t)seconds;
  nanosleep(&(struct timespec){.tv_sec = whole, .tv_nsec = (long)((seconds - (double)whole) * 1e9)}, NULL);
  return 0;
}

// (path) -> the file's SHA-256 in hexadecimal
static int sha256(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  FILE *file = fopen(path, "rb");
  EVP_MD_CTX *context = EVP_MD_CTX_new();
  unsigned char buffer[1 << 16], digest[32];
  bool ok = file && context && EVP_DigestInit_ex(context, EVP_sha256(), NULL);
  for (size_t count; ok && (count = fread(buffer, 1, sizeof buffer, file));)
    ok = EVP_DigestUpdate(context, buffer, count);
  ok = ok && !ferror(file) && EVP_DigestFinal_ex(context, digest, NULL);
  EVP_MD_CTX_free(context);
  if (file) fclose(file);
  if (!ok) return luaL_error(L, "cannot read %s", path);
  char text[2 * sizeof digest + 1];
  for (size_t i = 0; i < sizeof digest; i++) snprintf(text + 2 * i, 3, "%02x", digest[i]);
  lua_pushstring(L, text);
  return 1;
}

__attribute__((visibility("default"))) int luaopen_moe_http(lua_State *L);

int luaopen_moe_http(lua_State *L) {
  static const luaL_Reg functions[] = {{"request", request}, {"sleep", wait_for}, {"sha256", sha256}, {0}};
  luaL_newlib(L, functions);
  return 1;
}
