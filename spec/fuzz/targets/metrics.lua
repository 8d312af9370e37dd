-- metrics.jsonl, as a resumed run reads it and draws it.
local fuzz = require "spec.fuzz.support"
local moe = require "moe"

local function logged()
  local layer = moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 2 }
  local report = moe.Report(fuzz.folder, { model = layer })
  for step = 1, 2 do
    layer(moe.randn { 4, 4 })
    report:log(step, { ["loss/train"] = 1 / step, rate = step == 1 and 0.5 or math.huge })
  end
  report:close()
  return fuzz.read(fuzz.folder .. "/metrics.jsonl")
end

local function resume() return moe.Report(fuzz.folder, { done = 2 ^ 40 }):close() end

local function run(input)
  fuzz.file("metrics.jsonl", input)
  local page, refusal = fuzz.try(resume)
  fuzz.expect(not page or not fuzz.read(page):find("<[Ss]cript"), "a name stays text in the page")
  return page, refusal
end

local lines = logged()
local seeds =
  { lines, "\239\187\191" .. lines:gsub("\n", "\r\n") .. '{"step":3', "\255\254" .. lines:gsub(".", "%0\0") }

return {
  seeds = seeds,
  run = run,
  sources = { "moe.monitor.report.metrics", "moe.monitor.report.records" },
  words = { "<script>", "nan" },
  is_json = true,
}
