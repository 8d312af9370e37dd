-- The cost of a report on a large model and a long run:  ./run bench/report.lua --help
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local lfs = require "lfs"
local moe = require "moe"
local timing = require "timing"

local MAX_MS, MAX_PAGE_MB, CLASSES = 2, 5, 200

local parser = argparse("report.lua", "Times logging and resuming a report, and fails if a target is missed.")
parser:option("--layers", "MoE layers.", "24", tonumber)
parser:option("--experts", "In each layer.", "64", tonumber)
parser:option("--records", "Calls of log.", "1000", tonumber)
local args = parser:parse()

moe.seed(0)
local layers, out = {}, os.tmpname()
os.remove(out)
for i = 1, args.layers do
  layers[i] = moe.nn.MoE { d_model = 2, d_ff = 1, num_experts = args.experts }
end
local model = moe.nn.Sequential(layers)

-- Random weights would leave most experts idle, and zeros are cheap to write and read.
local function route_evenly(_, ctx)
  local experts = moe.randint(args.experts, { ctx.input:size(1), 1 })
  return moe.route.plan { experts = experts, weights = moe.ones(experts:shape()) }
end
for _, layer in ipairs(layers) do
  layer:set_policy(route_evenly)
end

-- Processor time, so that the disk's speed and other programs count for little.
local report, logging = moe.Report(out, { model = model }), 0
for step = 1, args.records do
  moe.no_grad(model, moe.randn { 7 * args.experts, 2 })
  local start = os.clock()
  report:log(step, { loss = 1 / step })
  logging = logging + os.clock() - start
end
report:close()

local start = os.clock()
report = moe.Report(out, { model = model, done = args.records })
local resuming = os.clock() - start
report:survey(moe.randn { CLASSES, 2 }, moe.arange(CLASSES))
local page_mb = lfs.attributes(report:close(), "size") / 1e6
local metrics_mb = lfs.attributes(out .. "/metrics.jsonl", "size") / 1e6
for name in lfs.dir(out) do
  os.remove(out .. "/" .. name)
end
os.remove(out)

print(("%d records of %d layers by %d experts: %.0f MB"):format(args.records, args.layers, args.experts, metrics_mb))
for _, part in ipairs { { "logging", logging }, { "resuming", resuming } } do
  local ms = 1e3 * part[2] / args.records
  timing.verdict(ms < MAX_MS, "%s takes %.2f ms a record; the limit is %g", part[1], ms, MAX_MS)
end
timing.verdict(page_mb < MAX_PAGE_MB, "the page has %.1f MB; the limit is %g", page_mb, MAX_PAGE_MB)
timing.finish()
