-- Cutting the jobs' ids into shards. After each shard the index says where to go on: at a job, so many tokens into it.
local Draft = require "moe.data.prepare.draft"
local check = require "moe.util.check"
local core = require "moe.core"
local index = require "moe.data.corpus.index"

---@class moe.ShardWriter
---@field tokens integer In the shards so far, with the one that is being written.
---@field package _folder string
---@field package _index moe.CorpusIndex
---@field package _id_bytes integer
---@field package _resumed? table The position that the first job must agree with.
---@field package _draft? moe.ShardDraft
local Writer = {}
Writer.__index = Writer

local function end_shard(self)
  table.insert(self._index.shards, self._draft:finish(self._index.tokenizer))
  self._draft = nil
end

local function fail_changed(self)
  check.fail("the inputs have changed where the last shard of %s ends; `overwrite` starts afresh", self._folder)
end

-- How many of the job's tokens an earlier preparation has written.
local function take_resumed(self, ids)
  local position = self._resumed
  self._resumed = nil
  if not position then return 0 end
  if core.crc32(0, ids:sub(1, position.tokens * self._id_bytes)) ~= position.tokens_crc32 then fail_changed(self) end
  return position.tokens
end

---@param position moe.InputPosition Before the job.
---@param ids string Packed.
---@param starts moe.Tensor int64
---@param skipped_records integer
function Writer:add(position, ids, starts, skipped_records)
  local listed, size = self._index, self._id_bytes
  local done, count, limit = take_resumed(self, ids), #ids / size, listed.settings.shard_tokens
  while done < count do
    self._draft = self._draft or Draft(index.shard_path(self._folder, #listed.shards + 1), size)
    local stop = math.min(count, done + limit - self._draft.tokens)
    local before, up_to_stop = starts:lt(done):sum():item(), starts:lt(stop):sum():item()
    self._draft:add(ids:sub(done * size + 1, stop * size), starts:narrow(1, before + 1, up_to_stop - before) - done)
    self.tokens, done = self.tokens + stop - done, stop
    if self._draft.tokens == limit then
      end_shard(self)
      listed.position = check.merge(position, { tokens = done, tokens_crc32 = core.crc32(0, ids:sub(1, done * size)) })
      index.write(self._folder, listed)
    end
  end
  listed.skipped_records = listed.skipped_records + skipped_records
end

---@param position moe.InputPosition After the last input.
function Writer:finish(position)
  take_resumed(self, "")
  if self._draft then end_shard(self) end
  self._index.finished, self._index.position = true, check.merge(position, { tokens = 0, tokens_crc32 = 0 })
  index.write(self._folder, self._index)
end

function Writer:close()
  if self._draft then self._draft:discard() end
end

---@param folder string
---@param listed moe.CorpusIndex What is there so far. It is changed.
---@param id_bytes integer
---@return moe.ShardWriter
return function(folder, listed, id_bytes)
  local self = { tokens = 0, _folder = folder, _index = listed, _id_bytes = id_bytes, _resumed = listed.position }
  for _, shard in ipairs(listed.shards) do
    self.tokens = self.tokens + shard.tokens
  end
  return setmetatable(self, Writer)
end
