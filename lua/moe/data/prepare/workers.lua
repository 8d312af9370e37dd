-- Running jobs in forked processes, and taking their replies in the order of the jobs.
local check = require "moe.util.check"
local core = require "moe.core"

-- How many replies for each worker may wait for an earlier one that is slow.
local MAX_AHEAD = 4

core.Channel_metatable.__index = core.Channel

local Pool = {}
Pool.__index = Pool

local function serve(channel, work)
  for request in channel.receive, channel do
    local is_done, reply = pcall(work, request)
    if not channel:send(is_done and reply or { tostring(reply) }) then return end
  end
end

-- Garbage goes first, so that a worker runs no finalizer of this process's.
function Pool:start_worker()
  if #self.channels == 0 then collectgarbage() end
  local channel, is_worker = core.fork_worker()
  if is_worker then
    pcall(serve, channel, self.work) -- No error may take a worker back into its parent's code.
    core.exit_worker()
  end
  table.insert(self.channels, channel)
  return channel
end

local function fail_ended(channel) check.fail("a worker has ended before its job (%s)", channel:close()) end

function Pool:receive()
  local position = core.wait_for_message(self.channels)
  local channel = self.channels[position or false]
  if not channel then return end
  local reply = channel:receive() or fail_ended(channel)
  self.running[channel].reply, self.running[channel] = reply, nil
  table.insert(self.idle, channel)
end

function Pool:deliver()
  while self.queue[1] and self.queue[1].reply do
    local first = table.remove(self.queue, 1)
    self.take(first.job, first.reply)
  end
end

-- An idle worker gets its next job before the replies are dealt with.
function Pool:submit(job)
  while #self.queue >= MAX_AHEAD * self.size do
    self:receive()
    self:deliver()
  end
  while #self.idle == 0 and #self.channels == self.size do
    self:receive()
  end
  local channel = table.remove(self.idle) or self:start_worker()
  if not channel:send(job.request) then fail_ended(channel) end
  job.request, self.running[channel] = nil, { job = job }
  table.insert(self.queue, self.running[channel])
  self:deliver()
end

function Pool:drain()
  while self.queue[1] do
    self:receive()
    self:deliver()
  end
end

-- The first job waits for a second, so that a small input starts no process. A failure in making a job comes after the
-- replies to the jobs before it, so the first fault in the inputs is the one that is reported.
function Pool:run(produce)
  local held, count, is_submitting = nil, 0, false
  local is_produced, failure = pcall(produce, function(job)
    count, is_submitting = count + 1, true
    if count == 2 then self:submit(held) end
    held = count == 1 and job or nil
    if not held then self:submit(job) end
    is_submitting = false
  end)
  if held then self.take(held, self.work(held.request)) end
  if not is_submitting then self:drain() end
  if not is_produced then error(failure, 0) end
end

---@param size integer The most processes. With 1, the work is done in this one.
---@param produce fun(submit: fun(job: { request: string[] }))
---@param work fun(request: string[]): string[] If it raises, the reply is its message alone.
---@param take fun(job: any, reply: string[])
return function(size, produce, work, take)
  if size == 1 then
    return produce(function(job) take(job, work(job.request)) end)
  end
  local pool = { size = size, work = work, take = take, channels = {}, idle = {}, running = {}, queue = {} }
  check.finally(function()
    for _, channel in ipairs(pool.channels) do
      channel:close()
    end
  end, pcall(Pool.run, setmetatable(pool, Pool), produce))
end
