-- The inputs as a row of jobs of about the same size, from any position on.
local check = require "moe.util.check"
local core = require "moe.core"
local each_part = require "moe.data.prepare.parts"
local pieces = require "moe.data.prepare.pieces"

local jobs = {}

-- What a small file costs beyond its text.
local PART_BYTES = 256

---A place between two parts of the inputs.
---@class moe.InputPosition
---@field files integer Those that are done.
---@field files_crc32 integer The checksum of the last of those.
---@field parts integer Those of the next file that are done.
---@field parts_crc32 integer Of their text.

---@class moe.TokenizingJob
---@field request string[] For each part its kind, path, line, text and context.
---@field position moe.InputPosition Before it.
---@field bytes_done integer Of the inputs, after it.

---@param inputs moe.CorpusInput[]
---@param files integer
---@return moe.InputPosition
function jobs.position_after(inputs, files)
  return { files = files, files_crc32 = files > 0 and inputs[files].checksum or 0, parts = 0, parts_crc32 = 0 }
end

-- A compressed file cannot be entered in the middle. So the parts that are done are read again, and compared.
local function each_new_part(inputs, start, read, visit)
  for number = start.files + 1, #inputs do
    local input, position = inputs[number], jobs.position_after(inputs, number - 1)
    local done = number == start.files + 1 and start.parts or 0
    local function fail_changed()
      check.fail("%s has changed in the part that is tokenized already; `overwrite` starts afresh", input.path)
    end
    read(input, function(part)
      if position.parts >= done then visit(input, part, position) end
      position = check.merge(position, { parts = position.parts + 1 })
      position.parts_crc32 = core.crc32(position.parts_crc32, part.text)
      if position.parts == done and position.parts_crc32 ~= start.parts_crc32 then fail_changed() end
    end)
    if position.parts < done then fail_changed() end
  end
end

---Calls `visit` with each job. A start at a job's position gives that job and the later ones again.
---@param inputs moe.CorpusInput[]
---@param start moe.InputPosition
---@param o table The options of `prepare_corpus`.
---@param encode moe.Encode
---@param visit fun(job: moe.TokenizingJob)
function jobs.each(inputs, start, o, encode, visit)
  local job, bytes = nil, 0
  local function read(input, visit_part) each_part(input, o, encode, visit_part) end
  each_new_part(inputs, start, read, function(input, part, position)
    job = job or { request = {}, position = position }
    for _, field in ipairs { part.kind, input.path, ("%.0f"):format(part.line), part.text, part.context } do
      table.insert(job.request, field)
    end
    job.bytes_done, bytes = input.bytes_before + part.offset, bytes + #part.text + PART_BYTES
    if bytes < pieces.BYTES / 2 then return end
    visit(job)
    job, bytes = nil, 0
  end)
  if job then visit(job) end
end

return jobs
