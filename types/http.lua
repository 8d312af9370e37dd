---@meta moe.http
-- What bindings/http builds. It is private to lua/moe.

---@class moe.Response
---@field status integer
---@field headers table<string, string> By their names in lower case.
---@field location? string Where a redirect leads.

---@alias moe.Receiver fun(bytes: string, response: moe.Response)

---@class moe.http
---@field request fun(url: string, headers: string[], timeout: number, receive: moe.Receiver?): moe.Response?, string?
---@field sleep fun(seconds: number)
---@field sha256 fun(path: string): string
local http = {}

return http
