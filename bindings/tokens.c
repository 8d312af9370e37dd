// Reading the files of a corpus.
#include "io/tokens.h"

#include "binding.h"

static moe_stored_integers arg_integers(lua_State *L, int table) {
  if (lua_isnil(L, table)) return (moe_stored_integers){0};
  return (moe_stored_integers){
      .path = arg_string(L, field(L, table, "path")),
      .file_bytes = arg_integer(L, field(L, table, "file_bytes")),
      .offset = arg_integer(L, field(L, table, "offset")),
      .count = arg_integer(L, field(L, table, "count")),
      .size = (int)arg_integer(L, field(L, table, "size")),
      .is_signed = opt_flag(L, field(L, table, "is_signed"), false),
  };
}

// (file, first from 0, count, vocabulary size) -> ids, starts; or nil and a message
static int read_tokens(lua_State *L) {
  luaL_checkstack(L, 32, "read_tokens");
  moe_token_file file = {
      .ids = arg_integers(L, field(L, 1, "ids")),
      .starts = arg_integers(L, field(L, 1, "starts")),
      .start_unit = arg_integer(L, field(L, 1, "start_unit")),
      .firsts = arg_integers(L, field(L, 1, "firsts")),
      .vocab_size = arg_integer(L, 4),
  };
  moe_tokens tokens = moe_read_tokens(&file, arg_integer(L, 2), arg_integer(L, 3));
  return moe_failed() ? push_problem(L) : push_pair(L, tokens.ids, tokens.starts);
}

void open_tokens(lua_State *L) {
  static const binding functions[] = {{"read_tokens", read_tokens, 0}, {0}};
  set_bindings(L, functions);
}
