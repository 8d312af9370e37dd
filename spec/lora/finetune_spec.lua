-- examples/finetune.lua, on a tiny model.
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local read_file = support.read_file

-- Runs the example, but dies by SIGKILL within a step.
local KILLED = [[
  local moe, steps = require "moe", 0
  local stop_requested = moe.stop_requested
  function moe.stop_requested()
    steps = steps + 1
    if steps == 5 then os.execute("kill -9 $PPID") end
    return stop_requested()
  end
  dofile("examples/finetune.lua")
]]

describe("finetune.lua", function()
  local folder, remove_folder

  local function arguments(out, flags)
    return ("%s/model %s/data.jsonl --out %s/%s %s"):format(folder, folder, folder, out, flags or "")
  end

  local function run(out, flags, script)
    return support.shell(("luajit %s %s"):format(script or "examples/finetune.lua", arguments(out, flags)))
  end

  local function expect(status, texts, output, got)
    assert.equal(status, got, output)
    for _, text in ipairs(texts) do
      assert(output:find(text, 1, true), output)
    end
    return output
  end

  setup(function()
    folder = support.scratch_folder(function(remove) remove_folder = remove end)
    local tokenizer, lines = moe.hf.byte_tokenizer(), {}
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    local sizes = { hidden_size = 16, intermediate_size = 16, num_hidden_layers = 2, num_attention_heads = 2 }
    sizes.model_type, sizes.vocab_size, sizes.num_key_value_heads, sizes.num_experts = "mixtral", 256, 1, 4
    moe.seed(1)
    moe.hf.save(folder .. "/model", moe.models.Decoder(sizes), { tokenizer = tokenizer })
    for i = 1, 20 do
      lines[i] = ('{"prompt": "%d", "completion": "the same"}'):format(i)
    end
    lines[21] = ('{"prompt": "%s", "completion": "lost"}'):format(("x"):rep(40))
    support.write_file(folder .. "/data.jsonl", table.concat(lines, "\n"))
    support.write_file(folder .. "/killed.lua", KILLED)
  end)

  teardown(function() remove_folder() end)

  local FLAGS =
    "--length 32 --lr 0.02 --steps 8 --accumulate 2 --dropout 0.1 --save-every 3 --train-router --top-experts 3"

  it("trains, reports, merges, and resumes bit for bit after a kill", function()
    local said =
      { "1 longer than --length 32", "1 with no answer left", "data.jsonl:21", "will take about", "has moved" }
    local output = expect(0, said, run("whole", FLAGS .. " --merge"))
    local last, first = output:match("held%-out loss (%S+), from (%S+)")
    assert(tonumber(last) < tonumber(first) - 0.3, output)
    assert(read_file(folder .. "/whole/report.html"):find("routing shift/layers.1.mlp", 1, true))
    local adapted, ids =
      moe.lora.load(folder .. "/whole/adapter", moe.hf.load(folder .. "/model")), moe.arange(6):view(1, 6)
    support.close(moe.hf.load(folder .. "/whole/merged")(ids), (adapted(ids)), 1e-4)

    expect(137, {}, run("killed", FLAGS, folder .. "/killed.lua"))
    assert.equal(3, moe.load(folder .. "/killed/checkpoint", {}, { random = false }).step)
    expect(1, { "--rank 2 conflicts" }, run("killed", "--resume --rank 2"))
    expect(0, { ("held-out loss %s, from %s"):format(last, first) }, run("killed", "--resume"))
    local weights = "/adapter/adapter_model.safetensors"
    assert(read_file(folder .. "/whole" .. weights) == read_file(folder .. "/killed" .. weights))

    local data = read_file(folder .. "/data.jsonl")
    support.write_file(folder .. "/data.jsonl", (data:gsub("lost", "gone")))
    expect(1, { "not those of the checkpoint" }, run("killed", "--resume"))
    expect(0, { "set aside" }, run("killed", "--length 32 --steps 1 --held-out 0"))
    assert(read_file(folder .. "/whole" .. weights) == read_file(folder .. "/killed/previous-1" .. weights))
  end)

  it("trains over a quantized and cached base, and merges into the unquantized one", function()
    expect(
      0,
      { "expert cache:", "merged model" },
      run("small", "--length 32 --steps 1 --quantize int4 --expert-cache 2kB --merge")
    )
    assert(not moe.is_quantized(moe.hf.load(folder .. "/small/merged").embed_tokens.weight))
  end)

  it("says which flags would make a large model fit, without its weights", function()
    local large = support.scratch_folder(finally)
    support.shell(("cp %s/model/*.json %s/model/*.jinja %s"):format(folder, folder, large))
    local config = [[{"model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 151936, "hidden_size": 2048,
      "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
      "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}]]
    support.write_file(large .. "/config.json", config)
    local needs = moe.lora.estimate_memory(large, { dtype = "auto" })
    assert.near(30.53e9 * 2, needs.weights, 0.1e9)
    local command = ("luajit examples/finetune.lua %s %s/data.jsonl --dry-run --rank 4 --memory 8GB "):format(
      large,
      folder
    )
    local output = expect(1, { "will not fit in 8.0 GB", "--quantize int4 --expert-cache" }, support.shell(command))
    expect(0, { "of 8.0 GB" }, support.shell(command .. output:match("%-%-quantize int4 %-%-expert%-cache %S+")))
  end)

  support.it_if(it, pending)(
    not require("lfs").attributes("BUNDLE"),
    "runs on ranks, one of which may get no row",
    function()
      local flags = "--length 32 --steps 3 --lr 0.02 --held-out 0.1"
      local alone = expect(0, {}, run("alone", flags .. " --batch-size 2")):match("held%-out loss (%S+), from")
      local output =
        expect(0, {}, ranks.start(2, "examples/finetune.lua " .. arguments("ranks", flags .. " --expert-parallel 2")))
      assert.near(tonumber(alone), tonumber(output:match("held%-out loss (%S+), from")), 2e-3)
    end
  )
end)
