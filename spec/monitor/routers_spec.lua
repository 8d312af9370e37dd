-- What a report takes from layers of the user's own and from policies, and the page that compares runs.
local json = require "moe.formats.json"
local moe = require "moe"
local support = require "spec.support"

local nn, route, raises, read_file = moe.nn, moe.route, support.raises, support.read_file

local function last_record(folder) return json.decode(read_file(folder .. "/metrics.jsonl"):match("([^\n]*)\n$")) end

local function best(logits, ctx)
  ctx:log("largest", logits:max())
  local weights, experts = route.softmax_topk(logits, 1)
  return route.plan { experts = experts, weights = weights }
end

local Own = nn.Module:extend("Own")

function Own.forward(_, x)
  local first = route.apply(function(logits) return route.apply(best, logits) end, x, { name = "first" })
  route.apply(best, x, { track = false })
  return x * first:drop(first.kept:logical_not()).weights * route.apply(best, -x).weights
end

describe("a report", function()
  support.on_each_device(it)("counts each router of one's own once, with its policy's metrics", function()
    local folder, model = support.scratch_folder(finally), nn.Sequential { Own() }
    local report = moe.Report(folder, { model = model })
    local run = moe.graph(function(x) return model(x) end)
    for _, x in ipairs { { { 1, 0 } }, { { 2, 0 } }, { { 3, 0 } } } do
      run(moe.tensor(x))
    end
    moe.recompute(model, moe.tensor({ { 0, 6 } }, { requires_grad = true })):sum():backward()
    model:eval()(moe.tensor { { 0, 100 } })
    report:log(1)
    local record = last_record(folder)
    assert.same({ 0.75, 0.25 }, record.routing["0.first"].load)
    assert.same({ 0.25, 0.75 }, record.routing["0"].load)
    assert.same({ 3, 0 }, { record["largest/0.first"], record["largest/0"] })
    report:log(2)
    assert.is_nil(last_record(folder)["largest/0"])
  end)

  it("surveys what it can of layers of one's own", function()
    local model = nn.Module:extend("Odd")()
    function model.forward(_, images)
      route.apply(best, moe.ones { 1, 2 }, { name = "batch" })
      route.apply(best, images:reshape(#images, -1), { name = "image" })
      route.apply(best, images:reshape(-1, 1), { name = "pixel" })
    end
    local report = moe.Report(support.scratch_folder(finally), { model = model })
    report:survey(moe.rand { 3, 1, 2, 2 }, moe.arange(3), { patch_size = 1 })
    local page = read_file(report:close())
    local function mentions(name) return select(2, page:gsub("Odd%." .. name, "")) end
    assert.same({ 0, 1, 2 }, { mentions("batch"), mentions("image"), mentions("pixel") })
  end)
end)

describe("a comparison of reports", function()
  local function run(folder, losses)
    local report = moe.Report(folder)
    for _, point in ipairs(losses) do
      report:log(point[1], { loss = point[2] })
    end
    return folder
  end

  it("draws each group's mean and spread, over the steps that each run has", function()
    local root, svg = support.scratch_folder(finally), require "moe.monitor.report.svg"
    local seeds = {
      run(root .. "/a", { { 10, 1 }, { 20, 2 }, { 30, 3 }, { 40, 7 } }),
      run(root .. "/b", { { 10, 3 }, { 30, 9 } }),
    }
    local groups = { seeds = seeds, ["<one>"] = run(root .. "/c", { { 10, 5 }, { 20, 0 / 0 }, { 30, 4 } }) }
    local page = read_file(moe.compare_reports(root .. "/new/all.html", groups, { title = "a & b" }))
    local wanted = svg.lines("loss", {
      { points = { { 10, 5, 0 }, { 20, 0 / 0, 0 }, { 30, 4, 0 } } },
      { points = { { 10, 2, 2 ^ 0.5 }, { 20, 4, 8 ^ 0.5 }, { 30, 6, 18 ^ 0.5 }, { 40, 7, 0 } } },
    })
    assert.equal(3, select(2, wanted:gsub('class="band"', "")))
    for _, part in ipairs { wanted, "8 ± 1.4 (2)", "&lt;one&gt;", "a &amp; b" } do
      assert.matches(part, page, 1, true)
    end
    assert.not_matches("<one>", page, 1, true)
  end)

  it("names a run that it cannot read, and keeps the old page", function()
    local root = support.scratch_folder(finally)
    local path = moe.compare_reports(root .. "/all.html", { run(root .. "/a", { { 1, 1 } }) })
    local page = read_file(path)
    assert.not_matches("<svg", page)
    raises("there is no " .. root .. "/b/metrics.jsonl", moe.compare_reports, path, { b = root .. "/b" })
    raises("'b' must have a folder", moe.compare_reports, path, { b = {} })
    raises("there are no runs", moe.compare_reports, path, {})
    support.write_file(root .. "/a/metrics.jsonl", "{}\n")
    raises("line 1 of", moe.compare_reports, path, { a = root .. "/a" })
    assert.equal(page, read_file(path))
  end)
end)
