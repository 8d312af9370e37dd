-- What the targets share.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local findings = require "spec.fuzz.findings"

local fuzz = { folder = os.getenv("MOE_FUZZ_SCRATCH"), read = files.read }

function check.warn() end

function fuzz.write(path, content)
  local file = assert(io.open(path, "wb"))
  assert(file:write(content))
  file:close()
  return path
end

---Writes a file in the scratch folder, and returns its path.
function fuzz.file(name, content) return fuzz.write(fuzz.folder .. "/" .. name, content) end

---The contents of the files in a folder whose names match.
function fuzz.samples(folder, pattern)
  local contents = {}
  for _, path in ipairs(files.below(folder)) do
    contents[#contents + 1] = path:find(pattern) and files.read(path) or nil
  end
  return contents
end

---What a reader gives, or nil and its refusal, which must name the file.
function fuzz.try(read, ...)
  local results = { pcall(read, ...) }
  if results[1] then return unpack(results, 2, table.maxn(results)) end
  local message = tostring(results[2])
  if not message:find(fuzz.folder, 1, true) then
    findings.note(message:gsub("'.*", ""):gsub("[-+.%d]+", ""):sub(1, 60), "no file is named: " .. message)
  end
  return nil, message
end

function fuzz.expect(holds, promise)
  if not holds then findings.note(promise, debug.traceback("it does not hold that " .. promise, 2)) end
end

function fuzz.little_endian(value, bytes) return core.encode(core.tensor(value, "int64", "cpu")):sub(1, bytes) end

function fuzz.big_endian(value) return fuzz.little_endian(value, 4):reverse() end

function fuzz.gzipped(bytes)
  local trailer = fuzz.little_endian(core.crc32(0, bytes), 4) .. fuzz.little_endian(#bytes, 4)
  return "\31\139\8\0\0\0\0\0\0\3" .. core.deflate(bytes):sub(3, -5) .. trailer
end

-- An input may hold several files.
local BOUNDARY = "\1\2\3\4"

function fuzz.joined(parts) return table.concat(parts, BOUNDARY) end

---At least `count` parts, of which the missing ones are empty.
function fuzz.parts(input, count)
  local parts = {}
  for part in (input .. BOUNDARY:rep(count)):gmatch("(.-)" .. BOUNDARY) do
    parts[#parts + 1] = part
  end
  return parts
end

return fuzz
