-- What a report holds. spec/integration/peers.py has TensorBoard read it.
local json = require "moe.formats.json"
local moe = require "moe"
local support = require "spec.support"

local each, raises, read_file = support.on_each_device(it), support.raises, support.read_file

local function records(folder)
  local list = {}
  for line in io.lines(folder .. "/metrics.jsonl") do
    list[#list + 1] = assert(json.decode(line))
  end
  return list
end

-- A token goes to the expert whose id is its first value.
local function by_first_value(capacity)
  local function policy(logits, ctx)
    local experts = ctx.input:narrow(2, 1, 1):long()
    return moe.route.plan { experts = experts, weights = logits:softmax(-1):gather(2, experts), capacity = capacity }
  end
  return moe.nn.MoE { d_model = 1, d_ff = 2, num_experts = 3, policy = policy }
end

describe("a report", function()
  each("logs values, and the routing of the training calls since the last time", function()
    local folder, model = support.scratch_folder(finally) .. "/new/run", moe.nn.Sequential { by_first_value(2) }
    local report = moe.Report(folder, { model = model })
    model(moe.tensor { { 0 }, { 0 }, { 0 }, { 2 } })
    moe.recompute(model, moe.tensor({ { 1 }, { 2 }, { 2 }, { 2 } }, { requires_grad = true })):sum():backward()
    model:eval()(moe.ones { 9, 1 })
    report:log(2, { loss = moe.tensor(0.25), odd = 0 / 0 })
    model:train()(moe.ones { 1, 1 })
    report:log(3)
    report:close()
    model(moe.ones { 1, 1 })
    report:log(4)
    local list = records(folder)
    assert.same({ 2, 0.25, "nan" }, { list[1].step, list[1].loss, list[1].odd })
    assert.same({ ["0"] = { load = { 0.375, 0.125, 0.5 }, dropped = 0.25, unrouted = 0.25 } }, list[1].routing)
    assert.same({ ["0"] = { load = { 0, 1, 0 }, dropped = 0, unrouted = 0 } }, list[2].routing)
    assert.is_nil(list[3].routing)
    raises("loss must be a number or a tensor of one element", report.log, report, 5, { loss = moe.ones { 2 } })
    raises("'step' is the report's own", report.log, report, 5, { step = 1 })
  end)

  each("counts the tokens that no expert takes, but not padding", function()
    local folder, policy = support.scratch_folder(finally), moe.policy.expert_choice { capacity_factor = 0.25 }
    local layer = moe.nn.MoE { d_model = 1, d_ff = 2, num_experts = 2, policy = policy }
    local report = moe.Report(folder, { model = layer })
    layer(moe.arange(8):float():unsqueeze(2), { mask = moe.arange(8):lt(5) })
    report:log(1)
    assert.same({ load = { 0.5, 0.5 }, dropped = 0, unrouted = 0.6 }, records(folder)[1].routing.MoE)
  end)

  each("counts the steps that a graph replays, and a graph follows a new policy", function()
    local folder, layer = support.scratch_folder(finally), by_first_value()
    local report, step = moe.Report(folder, { model = layer }), moe.graph(function(x) return (layer(x)) end)
    for i = 1, 8 do
      moe.no_grad(step, moe.full({ 2, 1 }, i <= 2 and 0 or 2))
      if i % 4 == 0 then report:log(i) end
    end
    layer:set_policy(moe.policy.topk { top_k = 3 })
    moe.no_grad(step, moe.ones { 2, 1 })
    report:log(9)
    local list = records(folder)
    assert.same({ { 0.5, 0, 0.5 }, { 0, 0, 1 } }, { list[1].routing.MoE.load, list[2].routing.MoE.load })
    assert.close({ 1 / 3, 1 / 3, 1 / 3 }, list[3].routing.MoE.load)
  end)

  it("resumes at a step, past a line that a kill cut short, and sets an older run aside", function()
    local folder = support.scratch_folder(finally)
    local report = moe.Report(folder)
    for step = 1, 4 do
      report:log(step, { loss = step })
    end
    support.write_file(
      folder .. "/metrics.jsonl",
      read_file(folder .. "/metrics.jsonl"):gsub("\n", "\r") .. '{"step":5,"lo'
    )
    moe.Report(folder, { done = 2 }):log(3, { loss = 30 })
    local list = records(folder)
    assert.same({ 3, 2, 30 }, { #list, list[2].loss, list[3].loss })
    assert.equal("1\n", (support.shell(("ls %s | grep -c tfevents"):format(folder))))
    local before = read_file(folder .. "/metrics.jsonl")
    moe.Report(folder)
    assert.same(
      { "", before },
      { read_file(folder .. "/metrics.jsonl"), read_file(folder .. "/metrics.previous.jsonl") }
    )
    support.write_file(folder .. "/metrics.jsonl", "loss 0.5\n" .. before)
    raises("line 1 of", moe.Report, folder, { done = 2 })
  end)

  it("resumes past a last line that is no text", function()
    local folder, line = support.scratch_folder(finally), '{"step":1,"time":5,"qualité":0.5}\n'
    for _, rest in ipairs { "\0\0\0", '{"step":2,"qualit\195', "\255\254\253" } do
      support.write_file(folder .. "/metrics.jsonl", line .. rest)
      moe.Report(folder, { done = 2 })
      assert.equal(line, read_file(folder .. "/metrics.jsonl"))
      support.write_file(folder .. "/metrics.jsonl", line .. rest .. "\n" .. line)
      raises("line 2 of", moe.Report, folder, { done = 2 })
    end
  end)

  it("keeps layers of the same name apart", function()
    local folder, layers = support.scratch_folder(finally), {}
    for i, name in ipairs { "moe", "moe#1", "moe" } do
      layers[i] = moe.nn.MoE { d_model = 1, d_ff = 1, num_experts = i + 1, name = name }
    end
    local model = moe.nn.Sequential(layers)
    local report = moe.Report(folder, { model = model })
    model(moe.ones { 4, 1 })
    report:log(1)
    report:survey(moe.ones { 2, 1 }, { 0, 1 })
    local routing = records(folder)[1].routing
    assert.same({ 3, 2, 4 }, { #routing["moe#1"].load, #routing["moe#2"].load, #routing["moe#3"].load })
    assert.equal(2, select(2, read_file(report:close()):gsub("<figcaption>moe#3<", "")))
  end)

  it("draws a long run from means, the same after resuming", function()
    local Series, folder = require "moe.monitor.report.series", support.scratch_folder(finally)
    local series, report = Series(), moe.Report(folder)
    for step = 1, 1001 do
      series:add(step, { 2 * step })
      report:log(step, { loss = step % 7 })
    end
    local points = series:points(400)
    assert.same({ 251, 2.5, 5, 1001, 2002 }, { #points, points[1][1], points[1][2], points[251][1], points[251][2] })
    assert.equal(10, #series:points(10))
    assert.equal(read_file(report:close()), read_file(moe.Report(folder, { done = 1001 }):close()))
  end)

  each("shows which classes and patches go to which experts", function()
    local layer = by_first_value()
    local model = moe.nn.Sequential { function(images) return images:flatten(2):unsqueeze(3) end, layer }
    local report = moe.Report(support.scratch_folder(finally), { model = model })
    local images = moe.tensor { { { { 2, 2 }, { 2, 2 } } }, { { { 0, 1 }, { 2, 0 } } }, { { { 0, 0 }, { 0, 1 } } } }
    report:survey(
      images,
      { 1, 0, 0 },
      { classes = { "shirt", "shoe" }, patch_size = 1, batch_size = 2, num_images = 2 }
    )
    local page = read_file(report:close())
    local cells = page:gsub("<td style[^>]*>", " ")
    assert.matches(
      'shirt 62 25 12\n<tr><th scope="row">shoe 0 0 100<',
      (cells:gsub("63", "62"):gsub("13", "12")),
      1,
      true
    )
    local patches = {}
    for expert in page:gmatch("<rect [^>]*><title>expert (%d)") do
      patches[#patches + 1] = expert
    end
    assert.equal("01202222", table.concat(patches))
    assert.is_true(layer.training)
  end)

  it("keeps users' text as text, and refers to nothing outside", function()
    local NAME, SHOWN = '<b>&"\255', "&lt;b&gt;&amp;&quot;\239\191\189"
    local layer = moe.nn.MoE { d_model = 1, d_ff = 2, num_experts = 12, name = NAME }
    local report = moe.Report(support.scratch_folder(finally), { model = layer, title = NAME })
    for step = 1, 1000 do
      if step % 500 == 0 then layer(moe.ones { 4, 1 }) end
      report:log(step, { [NAME] = step < 1000 and step or math.huge, never = 0 / 0 })
    end
    report:survey(moe.ones { 2, 1, 1, 1 }, { 0, 0 }, { classes = { NAME }, patch_size = 1 })
    local page = read_file(report:close())
    assert.matches('<th scope="row">' .. SHOWN, page, 1, true)
    for _, unwanted in ipairs { "<b>", "\255", "<script", "https?:", "src=", 'href="[^d]', "[,M]nan", ",%-?inf" } do
      assert.is_nil(page:find(unwanted), unwanted)
    end
  end)
end)
