-- The environment variables of the Hugging Face clients.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"

local variables = {}

local function get(name)
  local value = os.getenv(name)
  return value ~= "" and value or nil
end

-- Replaces a leading ~ or ~USER. As in Python, an unknown user or variable stays as it is written.
local function expand_user(path)
  return (
    path:gsub(
      "^~([^/]*)",
      function(user) return user == "" and (get("HOME") or core.home_of()) or core.home_of(user) end
    )
  )
end

local function expand_variables(path)
  return (
    path:gsub("%$({?)([%w_]+)(}?)", function(opening, name, closing)
      local value = os.getenv(name)
      if value and opening == "" then return value .. closing end
      return closing == "}" and value
    end)
  )
end

local function get_path(name)
  local path = get(name)
  return path and expand_user(expand_variables(expand_user(path)))
end

---@param name string
---@return boolean
function variables.is_on(name)
  return ({ ["1"] = true, ON = true, YES = true, TRUE = true })[(get(name) or ""):upper()] == true
end

local function home()
  return get_path("HF_HOME") or (get_path("XDG_CACHE_HOME") or expand_user("~/.cache")) .. "/huggingface"
end

---@param given? string The option `cache_dir`.
---@return string
function variables.cache(given)
  if given then return given == "" and "." or expand_user(given) end
  return get_path("HF_HUB_CACHE") or get_path("HUGGINGFACE_HUB_CACHE") or home() .. "/hub"
end

local function stored_token()
  local path = get_path("HF_TOKEN_PATH") or home() .. "/token"
  return get("HF_TOKEN")
    or get("HUGGING_FACE_HUB_TOKEN")
    or core.path_kind(path) == "file" and files.read_text(path)
    or nil
end

-- No message may show the token, not even one that refuses it.
local function clean_token(token)
  if token == true or (token == nil and not variables.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) then
    token = stored_token()
  end
  if not token then return nil end
  token = type(token) == "string" and token:match("^%s*(.-)%s*$")
  if not token or token:find("[^!-~]") then check.fail("the access token must be one word of ASCII") end
  return token ~= "" and token or nil
end

---@class moe.hf.Client
---@field endpoint string
---@field host string What messages call the endpoint.
---@field token? string
---@field look_up_timeout number In seconds without progress.
---@field download_timeout number

---@param token? string|boolean False sends none, and true the stored one.
---@return moe.hf.Client
function variables.client(token)
  local endpoint = (get("HF_ENDPOINT") or "https://huggingface.co"):gsub("/+$", "")
  local host = endpoint:match("^https?://([^/]+)") or check.fail("HF_ENDPOINT must start with https:// or http://")
  return {
    endpoint = endpoint,
    host = host:match("[^@]*$"),
    token = clean_token(token),
    look_up_timeout = tonumber(get("HF_HUB_ETAG_TIMEOUT")) or 10,
    download_timeout = tonumber(get("HF_HUB_DOWNLOAD_TIMEOUT")) or 10,
  }
end

return variables
