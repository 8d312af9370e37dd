---@meta moe.unicode
-- What bindings/unicode builds. It is private to lua/moe.

---@class moe.unicode
---@field compile fun(source: string): userdata?, string?
---@field find_all fun(pattern: userdata, text: string): integer[]?, string? Each match's first and last byte.
---@field find_invalid fun(text: string): integer?
---@field normalize fun(text: string, form: "NFC"|"NFD"|"NFKC"|"NFKD"): string
---@field lower fun(text: string): string
---@field new_model fun(vocab: table<string, integer>, merges: integer[], options: table): userdata
---@field packed_merges fun(model: userdata): string
---@field new_pre_tokenizer fun(steps: table[]): userdata
---@field encode fun(model: userdata, steps: userdata, text: string, ...: integer): string?, (string|integer)?, string?
---@field unpack_ids fun(packed: string): integer[]
local unicode = {}

return unicode
