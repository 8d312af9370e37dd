-- Requests to the hub. Redirects are followed here rather than by libcurl, so that one rule decides who gets the token.
local atomic = require "moe.formats.atomic"
local check = require "moe.util.check"
local files = require "moe.formats.files"
local folders = require "moe.formats.folders"
local progress = require "moe.hf.progress"
local version = require "moe.version"

local download = {}

local MAX_REDIRECTS, MAX_LISTING_BYTES = 20, 2 ^ 22
local MAX_RETRIES, MAX_BACKOFF, MAX_WAIT, RETRY_TIMEOUT = 5, 8, 600, 60 -- The last three are in seconds.

local function http()
  local loaded, module = pcall(require, "moe.http")
  if not loaded then check.fail("downloading needs libcurl and libcrypto; `moe doctor` says what is missing") end
  return module --[[@as moe.http]]
end

local function origin_of(url)
  local origin = url:match("^[^/]*//[^/?#]*"):lower()
  return origin:match("^(https:.*):443$") or origin:match("^(http:.*):80$") or origin
end

-- Returns the last response; or nil, the cause, and whether a retry is pointless. `is_enough` may end it at a redirect.
local function follow(client, url, request, is_enough)
  for _ = 0, MAX_REDIRECTS do
    local headers = { "User-Agent: luamoe/" .. version, "Accept-Encoding: identity", request.range }
    if client.token and origin_of(url) == origin_of(client.endpoint) then
      headers[#headers + 1] = "Authorization: Bearer " .. client.token
    end
    local response, cause = http().request(url, headers, request.timeout, request.receive)
    if not (response and response.location) or (is_enough and is_enough(response)) then return response, cause end
    if not response.location:find(url:find("^https:") and "^https://" or "^https?://") then
      return nil, "a redirect leads to a protocol that is not as safe", true
    end
    url = response.location
  end
  return nil, "the redirects do not end", true
end

---Whether a status means that the same request may succeed later.
---@param status integer
---@return boolean
function download.is_busy(status) return status == 408 or status == 429 or (status >= 500 and status ~= 501) end

-- In seconds. The hub's RateLimit header gives the requests that remain, and the time until there are more.
local function requested_wait(response)
  local headers = response and response.headers or {}
  local reset = response
    and response.status == 429
    and (headers.ratelimit or ""):match(";%s*r%s*=%s*0%s*;%s*t%s*=%s*(%d+)")
  return tonumber(reset or (headers["retry-after"] or ""):match("^%d+$"))
end

local function failure_of(response, cause) return response and ("it answers %d"):format(response.status) or cause end

-- Waits before a request's next retry, and returns whether there is to be one.
local function wait_to_retry(client, retry, response, cause)
  local requested = requested_wait(response)
  local seconds = requested and requested + 1 or math.min(2 ^ (retry - 1), MAX_BACKOFF)
  if retry > MAX_RETRIES or seconds > MAX_WAIT then return false end
  local text = "luamoe: %s: %s; retry %d of %d in %d s\n"
  io.stderr:write(text:format(client.host, failure_of(response, cause), retry, MAX_RETRIES, seconds))
  http().sleep(seconds)
  return true
end

-- Repeats a request while the server is busy or out of reach, and `may_retry` agrees.
local function with_retries(client, request, may_retry)
  local retry, timeout = 0, client.look_up_timeout
  while true do
    local response, cause, is_final = request(timeout)
    if is_final or (response and not download.is_busy(response.status)) then return response, cause end
    retry, timeout = retry + 1, math.max(timeout, RETRY_TIMEOUT)
    if not (may_retry(response ~= nil) and wait_to_retry(client, retry, response, cause)) then
      return response, cause
    end
  end
end

-- The size of the file that an answer holds whole. That of a compressed answer says nothing about it.
local function size_in(response)
  local is_plain = (response.headers["content-encoding"] or "identity") == "identity"
  return response.status == 200 and is_plain and tonumber(response.headers["content-length"]) or nil
end

---@class moe.hf.Found
---@field status integer
---@field code? string The hub's name for an error.
---@field commit? string
---@field etag? string For a large file, its SHA-256.
---@field size? integer
---@field wait? integer The seconds that a busy server asks for.

---What the hub says of a file. For a large one it says so in the redirect to its storage, which may refuse a HEAD.
---@param client moe.hf.Client
---@param url string
---@param may_retry fun(is_busy: boolean): boolean
---@return moe.hf.Found?
---@return string? cause
function download.look_up(client, url, may_retry)
  local commit
  local function is_enough(redirect)
    commit = commit or redirect.headers["x-repo-commit"]
    local leaves_hub = origin_of(redirect.location) ~= origin_of(url)
    return commit and (redirect.headers["x-linked-etag"] or leaves_hub and redirect.headers.etag)
  end
  local function request(timeout) return follow(client, url, { timeout = timeout }, is_enough) end
  local response, cause = with_retries(client, request, may_retry)
  if not response then return nil, cause end
  local headers = response.headers
  local etag = headers["x-linked-etag"] or headers.etag
  return {
    status = response.status,
    code = headers["x-error-code"],
    commit = commit or headers["x-repo-commit"],
    etag = etag and (etag:match('"(.*)"') or etag:gsub("^W/", "")),
    size = tonumber(headers["x-linked-size"]) or size_in(response),
    wait = requested_wait(response),
  }
end

---A short answer of the hub's API.
---@param client moe.hf.Client
---@param url string
---@param may_retry fun(is_busy: boolean): boolean
---@return moe.Response?
---@return string body Without a response, the cause.
function download.get(client, url, may_retry)
  local parts
  local function request(timeout)
    local size = 0
    parts = {}
    local function receive(bytes, response)
      size = size + #bytes
      if size > MAX_LISTING_BYTES then check.fail("%s sends a list of files of over 4 MiB", client.host) end
      if response.status == 200 then parts[#parts + 1] = bytes end
    end
    return follow(client, url, { timeout = timeout, receive = receive })
  end
  local response, cause = with_retries(client, request, may_retry)
  return response, cause or table.concat(parts)
end

local function size_of(path)
  local file = files.open(path, "ab")
  local size = file:seek("end")
  file:close()
  return size
end

-- Asks once for what the partial file lacks. Returns what `follow` does.
local function continue(client, url, partial, size, show)
  local done, file = size_of(partial), nil
  local function receive(bytes, response)
    if response.status ~= 200 and response.status ~= 206 then return end
    if not file then
      local from = response.status == 200 and 0 or tonumber((response.headers["content-range"] or ""):match("%d+"))
      if from ~= 0 and from ~= done then error("the server sent another part of the file", 0) end
      file, done = files.open(partial, from == 0 and "wb" or "ab"), from == 0 and 0 or done
    end
    done = done + #bytes
    if size and done > size then
      error(("the server sent more than the %.0f bytes that it announced"):format(size), 0)
    end
    local written, cause = file:write(bytes)
    if not written then error(("cannot write %s: %s"):format(partial, cause), 0) end
    show(done)
  end
  local function close()
    if file then file:close() end
  end
  local range = done > 0 and ("Range: bytes=%.0f-"):format(done) or nil
  local request = { timeout = client.download_timeout, range = range, receive = receive }
  return check.finally(close, pcall(follow, client, url, request))
end

-- Returns nothing once the partial file is complete, and else the cause. Without a size, an unbroken answer is the end.
local function complete(client, url, partial, size, show)
  local longest, retry = size_of(partial), 0
  while size_of(partial) ~= size do
    local response, cause, is_final = continue(client, url, partial, size, show)
    local status = response and response.status
    if size_of(partial) == size or (status and status < 300 and not size) then return nil end
    if status and status < 300 then
      response, cause = nil, "the answer was short"
    end
    if status == 416 then os.remove(partial) end -- The server cannot send the rest, so start again.
    if is_final or (response and status ~= 416 and not download.is_busy(status)) then
      return failure_of(response, cause)
    end
    retry, longest = size_of(partial) > longest and 0 or retry + 1, math.max(longest, size_of(partial))
    if retry > 0 and not wait_to_retry(client, retry, response, cause) then return failure_of(response, cause) end
  end
end

---Downloads to PATH.incomplete, going on from what is there, and gives the file its name only once it has the
---announced size and, if its ETag is one, SHA-256.
---@param client moe.hf.Client
---@param url string
---@param found moe.hf.Found
---@param path string
---@param label string
function download.fetch(client, url, found, path, label)
  local partial, size = path .. ".incomplete", found.size
  if size and size_of(partial) > size then os.remove(partial) end
  local failure = complete(client, url, partial, size, progress(label, size))
  if failure then
    local text = "downloading %s from %s stopped after %.0f%s bytes, and the next try goes on from there: %s"
    check.fail(text, label, client.host, size_of(partial), size and (" of %.0f"):format(size) or "", failure)
  end
  if #found.etag == 64 and not found.etag:find("%X") and http().sha256(partial) ~= found.etag:lower() then
    os.remove(partial)
    check.fail("downloading %s gave a damaged file, whose SHA-256 is not the hub's; it has been removed", label)
  end
  folders.sync(partial)
  local renamed, cause = os.rename(partial, path)
  if not renamed then check.fail("cannot write %s", cause) end
end

---Calls `fn` while no other rank or program holds the lock.
---@param path string
---@param fn fun()
function download.locked(path, fn)
  -- In a shared cache the lock may be another user's file, which can still be opened for reading.
  local file = io.open(path, "ab") or io.open(path, "rb") or files.open(path, "ab")
  local locked, cause = atomic.lock(file)
  if not locked then check.warn(("cannot lock %s: %s"):format(path, cause)) end
  check.finally(function() file:close() end, pcall(fn))
end

return download
