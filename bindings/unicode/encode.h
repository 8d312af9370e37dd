#pragma once
#include <lua.h>

// Adds the model and the pre-tokenizer to the module, which is on top of the stack.
void open_encoding(lua_State *L);
