-- A hub on loopback:  hub_server.lua FOLDER LOG [STORAGE_URL]
-- It prints its port and process id, and serves the folder as test/NAME, where NAME says how it misbehaves.
-- Each line of FOLDER/failures is `COUNT METHOD PATTERN STATUS [HEADER: VALUE]`, the answer to the next COUNT requests
-- whose path has that pattern. The status 0 closes the connection.
local ffi = require "ffi"

ffi.cdef [[
  struct address { uint16_t family; uint8_t port[2], host[4], padding[8]; };
  int socket(int, int, int), bind(int, const void *, unsigned), listen(int, int), accept(int, void *, void *);
  int getsockname(int, void *, unsigned *), close(int), getpid(void);
  long recv(int, void *, size_t, int), send(int, const void *, size_t, int);
  unsigned alarm(unsigned);
]]
local C, AF_INET, SOCK_STREAM, MSG_NOSIGNAL = ffi.C, 2, 1, 0x4000
local folder, log_path, storage = ...
local COMMIT = ("c0ffee00"):rep(5)

local function read(path)
  local file = io.open(path, "rb")
  local content = file and file:read("*a")
  return content, file and file:close()
end

local hashes = {}

local function etag_of(file)
  local pipe = not hashes[file] and io.popen(("sha256sum <'%s/%s'"):format(folder, file))
  hashes[file] = hashes[file] or pipe:read(64)
  return ('"%s"'):format(hashes[file]), pipe and pipe:close()
end

local failed = {}

local function planned_failure(method, path)
  for line in (read(folder .. "/failures") or ""):gmatch("[^\n]+") do
    local count, wanted, pattern, status, rest = line:match("^(%d+) (%S+) (%S+) (%d+) ?(.*)$")
    if method:find(wanted) and path:find(pattern) and (failed[line] or 0) < tonumber(count) then
      local name, value = rest:match("^(.-): (.*)$")
      failed[line] = (failed[line] or 0) + 1
      return tonumber(status), name and { [name] = value } or {}, "<p>Not the file</p>"
    end
  end
end

local function listing(subfolder)
  local pipe, entries = assert(io.popen(("ls '%s/%s' 2>/dev/null"):format(folder, subfolder))), {}
  for name in pipe:lines() do
    entries[#entries + 1] = ('{"type":"file","path":"%s/%s"}'):format(subfolder, name)
  end
  pipe:close()
  if #entries == 0 then return 404, { ["X-Error-Code"] = "EntryNotFound" } end
  return 200, {}, "[" .. table.concat(entries, ",") .. "]"
end

local function gzipped(file)
  local pipe = assert(io.popen(("gzip -c '%s/%s'"):format(folder, file)))
  return pipe:read("*a"), pipe:close()
end

-- What mirrors do otherwise than the hub.
local function as_mirror(name, method, path, file, headers, content)
  if name == "unsized" and method == "HEAD" then headers["Content-Length"] = false end
  if name == "weak" then headers.ETag = ('W/"%s.5+x="'):format(headers.ETag:sub(2, 12)) end
  if name == "gzipped" then
    headers["Content-Encoding"], content = "gzip", gzipped(file)
  end
  if name == "relative" then
    return 307,
      { ["X-Repo-Commit"] = COMMIT, ["X-Linked-ETag"] = headers.ETag, Location = path:gsub("relative", "raw") }
  end
  if name == "raw" then return method == "GET" and 200 or 403, {}, content end
  return 200, headers, content
end

local MIRRORS = { unsized = true, weak = true, gzipped = true, relative = true, raw = true, branches = true }

local function refusal(name, revision, request)
  if name == "absent" then return 401, { ["X-Error-Code"] = "RepoNotFound" } end
  if name == "gated" and not request:find("Authorization: Bearer hf_secret\r") then
    return 403, { ["X-Error-Code"] = "GatedRepo", ["X-Error-Message"] = request:match("Bearer %S+") }
  end
  if name == "branches" and revision ~= "main" then return 404, {} end
  if revision ~= "main" and revision ~= COMMIT then return 404, { ["X-Error-Code"] = "RevisionNotFound" } end
  if read(folder .. "/down") then return 503, {} end
end

-- The status, the headers, the body, and how much of that is sent.
local function answer(request)
  local method, path = request:match("^(%u+) (%S+)")
  local status, headers, page = planned_failure(method, path)
  if status then return status, headers, page end
  if path:find("^/api/") then return listing(path:match("/tree/%x+/(.+)$")) end
  local name, revision, file = path:match("^/test/([^/]+)/resolve/([^/]+)/(.+)$")
  status, headers = refusal(name, revision, request)
  if status then return status, headers end
  if name == "moved" then return 307, { Location = path:gsub("moved", "plain") } end
  if name == "loop" then return 302, { Location = path } end
  local content, from = read(folder .. "/" .. file), tonumber(request:match("Range: bytes=(%d+)"))
  if not content and name == "branches" then return 404, {} end
  if not content then return 404, { ["X-Repo-Commit"] = COMMIT, ["X-Error-Code"] = "EntryNotFound" } end
  headers = { ["X-Repo-Commit"] = COMMIT, ETag = name == "strange" and '"../../escaped"' or etag_of(file) }
  if MIRRORS[name] then return as_mirror(name, method, path, file, headers, content) end
  if name == "stored" and storage then
    headers["X-Linked-ETag"], headers["X-Linked-Size"], headers.Location = headers.ETag, #content, storage .. path
    return 302, headers
  end
  if method == "HEAD" or not file:find("safetensors$") then return 200, headers, content end
  if name == "damaged" then return 200, headers, content:sub(1, -2) .. "?" end
  if name == "rangeless" then return 200, headers, content, not from and 5000 or nil end
  if name == "stuck" and from and not read(folder .. "/repaired") then return 500, {}, "server error" end
  headers["Content-Range"] = from and ("bytes %d-%d/%d"):format(from, #content - 1, #content)
  local is_cut = name == "flaky" or (name == "stuck" and not from)
  return from and 206 or 200, headers, content:sub((from or 0) + 1), is_cut and 5000 or nil
end

local function serve(connection)
  local request, buffer = "", ffi.new("char[4096]")
  while not request:find("\r\n\r\n") do
    local count = C.recv(connection, buffer, 4096, 0)
    if count <= 0 then return end
    request = request .. ffi.string(buffer, count)
  end
  local log = assert(io.open(log_path, "a"))
  log:write(request)
  log:close()
  local status, headers, body, sent = answer(request)
  if status == 0 then return end
  local response = ("HTTP/1.1 %d -\r\nConnection: close\r\n"):format(status)
  if headers["Content-Length"] == nil then headers["Content-Length"] = #(body or "") end
  for name, value in pairs(headers) do
    if value then response = response .. ("%s: %s\r\n"):format(name, value) end
  end
  response = response .. "\r\n" .. (request:find("^GET") and body or ""):sub(1, sent)
  C.send(connection, response, #response, MSG_NOSIGNAL)
end

local listener, address = C.socket(AF_INET, SOCK_STREAM, 0), ffi.new("struct address", AF_INET, {}, { 127, 0, 0, 1 })
assert(C.bind(listener, address, 16) == 0 and C.listen(listener, 8) == 0)
C.getsockname(listener, address, ffi.new("unsigned[1]", 16))
print(256 * address.port[0] + address.port[1], C.getpid())
io.stdout:flush()
C.alarm(300) -- In case the test dies.
while true do
  local connection = C.accept(listener, nil, nil)
  serve(connection)
  C.close(connection)
end
