-- Files that are damaged or past a limit, of which `./run fuzz` has found some. docs/reliability.md lists the limits.
local checkpoints = require "spec.support.checkpoints"
local core = require "moe.core"
local json = require "moe.formats.json"
local moe = require "moe"
local support = require "spec.support"

local raises, read_file, write_file = support.raises, support.read_file, support.write_file

local function little_endian(value) return core.encode(core.tensor(value, "int64", "cpu")) end
local function big_endian(value) return little_endian(value):sub(1, 4):reverse() end

describe("a safetensors file", function()
  it("that has been closed says so, and leaves the target alone", function()
    local path, target = support.scratch_folder(finally) .. "/single", moe.zeros { 2 }
    moe.safetensors.save(path, { x = moe.ones { 2 } })
    local file = moe.safetensors.open(path)
    raises("the target must be a tensor", file.read_into, file, "x", {})
    file:close()
    raises({ path, "has been closed" }, file.read_into, file, "x", target)
    raises({ path, "has been closed" }, file.crc32, file)
    support.equal(target, { 0, 0 })
  end)
end)

describe("a file that is read whole", function()
  it("is refused by its length alone", function()
    local folder = support.scratch_folder(finally)
    local path = folder .. "/config.json"
    local function make_sparse(bytes) support.shell(("truncate -s %.0f %s"):format(bytes, support.quote(path))) end
    make_sparse(2 ^ 27 + 1)
    raises({ path, "the limit of 128 MiB" }, moe.hf.load, folder)
    make_sparse(2 ^ 30 + 1)
    for _, read in ipairs { moe.data.read_text, moe.data.read_labelled, moe.data.read_image } do
      raises({ path, "the limit of 1024 MiB" }, read, path)
    end
  end)

  it("is held to the limit after unpacking too", function()
    local path = support.scratch_folder(finally) .. "/text.gz"
    support.shell("yes | head -c 1048580 | gzip >" .. support.quote(path))
    raises({ path, "the limit of 1 MiB" }, core.read_text, path, 2 ^ 20)
    assert.equal(1048580, #core.read_text(path, 2 ^ 21))
  end)
end)

describe("JSON", function()
  it("nests 200 deep and no more, whatever its comments hold", function()
    assert.is_table((json.decode(("["):rep(200) .. ("]"):rep(200))))
    for _, text in ipairs { ("["):rep(201) .. ("]"):rep(201), ("[/*]*/"):rep(9999), '/*"*/' .. ('{"a":'):rep(9999) } do
      assert.matches("nests more than 200 deep", select(2, json.decode(text)))
    end
  end)
end)

describe("an image", function()
  local function png_of_size(width, height)
    local png = read_file("spec/fixtures/samples/rgb.png")
    local header = "IHDR" .. big_endian(width) .. big_endian(height) .. png:sub(25, 29)
    return png:sub(1, 12) .. header .. big_endian(core.crc32(0, header)) .. png:sub(34)
  end

  it("is refused if its file is too short for its size, or a side too long", function()
    local path, jpeg =
      support.scratch_folder(finally) .. "/image", read_file("spec/fixtures/samples/large-progressive.jpg")
    local sizes = jpeg:find("\255\194", 1, true) + 4
    for content, cause in pairs {
      [png_of_size(11000, 11000)] = "11000 x 11000 pixels, but too few bytes",
      [png_of_size(70000, 1)] = "2^16 to a side",
      [jpeg:sub(1, sizes) .. "\39\16\39\16" .. jpeg:sub(sizes + 5)] = "10000 x 10000 pixels, but too few bytes",
    } do
      write_file(path, content)
      raises({ path, cause }, moe.data.read_image, path)
    end
  end)

  it("is read at the best compression that there is", function()
    local path = support.scratch_folder(finally) .. "/black.png"
    moe.data.write_png(path, moe.zeros({ 1, 2048, 2048 }, { dtype = "uint8" }))
    assert.same({ 1, 2, 2 }, moe.data.read_image(path, { size = 2 }):shape())
  end)

  it("has at most 256 scans", function()
    local path, jpeg =
      support.scratch_folder(finally) .. "/image", read_file("spec/fixtures/samples/large-progressive.jpg")
    local first_scan = jpeg:match("(\255\218.-)\255\196")
    write_file(path, jpeg:sub(1, -3) .. first_scan:rep(300) .. "\255\217")
    raises({ path, "more than 256 scans" }, moe.data.read_image, path)
  end)
end)

describe("a safetensors file", function()
  local function tensor(shape, offsets)
    return ('{"dtype":"U8","shape":[%s],"data_offsets":[%s]}'):format(shape, offsets)
  end

  it("has tensors that fill it exactly, and strings as its metadata", function()
    local path, whole = support.scratch_folder(finally) .. "/file", '"a":' .. tensor(4, "0,4")
    for members, cause in pairs {
      [whole .. ',"b":' .. tensor(2, "2,4")] = "'b' overlaps another tensor",
      ['"a":' .. tensor(2, "2,4")] = "'a' comes after unused bytes",
      ['"a":' .. tensor(2, "0,2") .. ',"a":' .. tensor(2, "2,4")] = "'a' comes after unused bytes",
      ['"a":' .. tensor(2, "0,2")] = "longer than its header says",
      ['"a":' .. tensor(4, "4,0")] = "'a' ends before it starts",
      ['"a":' .. tensor("4,null,1", "0,4")] = "the header's entry for 'a' is malformed",
      ['"a":' .. tensor("4,1,1,1,1,1,1,1,1", "0,4")] = "at most 8 dimensions",
      [whole .. ',"b":' .. tensor("0,1e15", "4,4")] = "the limit is 2^48 elements",
      [whole .. ',"__metadata__":{"step":1}'] = "metadata must map names to strings",
      ['"\255":' .. tensor(4, "0,4")] = "not UTF-8",
    } do
      write_file(path, little_endian(#members + 2) .. "{" .. members .. "}1234")
      raises({ path, cause }, moe.safetensors.load, path)
    end
    write_file(path, little_endian(1e8 + 1) .. "{}")
    raises({ path, "the limit is 100 MB" }, moe.safetensors.load, path)
    raises("must be UTF-8", moe.safetensors.save, path, {}, { note = "caf\233" })
  end)
end)

describe("a checkpoint that another program has written", function()
  local state = require "moe.formats.state"

  local function write_index(folder, text)
    local _, metadata = moe.safetensors.load(folder .. "/_index.safetensors")
    metadata.state, metadata.crc32 = text, tostring(core.crc32(0, text))
    moe.safetensors.save(folder .. "/_index.safetensors", {}, metadata)
  end

  it("is refused if its index has another form", function()
    local folder, ranks = support.scratch_folder(finally) .. "/checkpoint", { { random = { 1, 0, 0, 0 } } }
    moe.save(folder, { step = 1 })
    for index, cause in pairs {
      [{ files = { {} }, ranks = ranks, balance = {} }] = "a file's name must be a string",
      [{ files = { _values = 1 }, ranks = ranks, balance = {} }] = "_values must be a table",
      [{ files = {}, ranks = {}, balance = {} }] = "each rank must be a table",
      [{ files = {}, ranks = ranks, balance = { model = { a = { load = { "a" } } } } }] = "each of load must be",
    } do
      write_index(folder, (state.encode("test", index)))
      raises({ folder, cause }, moe.load, folder)
    end
    write_index(folder, '[["n:nan",true]]')
    raises({ folder, "NaN as a key" }, moe.load, folder)
  end)

  it("is refused by an object whose state has another form", function()
    local optimizer = moe.optim.SGD(moe.nn.Linear(1, 1), { lr = 0.1 })
    local loader = moe.data.Loader({ moe.ones { 2 } }, { batch_size = 1 })
    raises("the state must be a table", loader.load_state_dict, loader, 1)
    for name, value in pairs { tensors = "a", lr = { "a" }, calls_with_grad = { weight = "a" } } do
      local saved = optimizer:state_dict()
      saved[name] = value
      raises("the state's " .. name, optimizer.load_state_dict, optimizer, saved)
    end
  end)
end)

describe("config.json", function()
  local folder

  before_each(function() folder = support.shell("mktemp -d"):match("[^\n]+") end)
  after_each(function() support.shell("rm -r " .. support.quote(folder)) end)

  local function refuses(case, change, cause)
    support.shell(("cp %s/* %s"):format(checkpoints.folder(case), support.quote(folder)))
    checkpoints.edit_json(folder .. "/config.json", function(config)
      for name, value in pairs(change) do
        config[name] = value
      end
    end)
    raises({ folder .. "/config.json", cause }, moe.hf.load, folder)
  end

  it("cannot ask for more than the weights could fill", function()
    for _, name in ipairs { "intermediate_size", "num_local_experts" } do
      refuses("mixtral", { [name] = 65536 }, "but its weights have only")
    end
    refuses("mixtral", { head_dim = 576 }, "but its weights have only")
    refuses("mixtral", { head_dim = 65536 }, "from 2 to 576")
    refuses("qwen2_moe", { shared_expert_intermediate_size = 2 ^ 31 }, "but its weights have only")
    refuses("qwen2_moe", { shared_expert_intermediate_size = 1e308 }, "intermediate_size must be at most")
    refuses("vit", { image_size = 65536 }, "but its weights have only")
    refuses("vit", { hidden_size = 2 ^ 20 }, "but its weights have only")
  end)

  it("is named when the model cannot be built", function()
    refuses("vit", { num_attention_heads = 12 }, "num_heads")
    refuses("vit", { id2label = { ["0"] = "a", ["1"] = "b", nan = "c" } }, "each key of id2label")
    refuses(
      "llama_scaled_rope",
      { rope_parameters = { rope_type = "llama3", slope = 1 } },
      "rope_parameters.slope is not"
    )
  end)
end)

-- A bundle's host need not have the libraries.
local with_oniguruma = (pcall(require, "moe.unicode") or not io.open("BUNDLE")) and describe or pending

with_oniguruma("tokenizer.json", function()
  local function tokenizer_with(folder, stages)
    local definition = json.decode(read_file("spec/fixtures/tokenizers/gpt2/tokenizer.json"), json.null)
    for name, stage in pairs(stages) do
      definition[name] = stage
    end
    write_file(folder .. "/tokenizer.json", json.encode(definition))
    return moe.hf.tokenizer(folder)
  end

  local function replace(regex, with) return { type = "Replace", pattern = { Regex = regex }, content = with } end

  local function repeated(step, count)
    local steps = {}
    for i = 1, count do
      steps[i] = step
    end
    return { normalizer = { type = "Sequence", normalizers = steps } }
  end

  local function template(single, special)
    return { post_processor = { type = "TemplateProcessing", single = single, special_tokens = { s = special } } }
  end

  it("is refused with the part that is wrong", function()
    local folder, start = support.scratch_folder(finally), { SpecialToken = { id = "s" } }
    for stages, cause in pairs {
      [template { true }] = "each item of single must be a table",
      [template { { SpecialToken = 1 } }] = "SpecialToken must be a table",
      [template({ start }, 1)] = "the template's token 's' is not defined",
      [template({ start }, { ids = "a" })] = "ids must be a table",
      [template({ start }, { ids = { "a" } })] = "the id of the token 's'",
      [{ post_processor = { type = "RobertaProcessing", cls = {}, sep = {} } }] = "the id of the token 'cls'",
      [{ added_tokens = { { content = "a", id = 1e18 } } }] = "the id of the token 'a'",
      [{ added_tokens = { { content = ("a"):rep(1025), id = 1 } } }] = "has over 1024 bytes",
      [{ normalizer = replace("a", ("a"):rep(65)) }] = "content is 65 long, and the limit is 64",
      [{ normalizer = replace(("a"):rep(2 ^ 15 + 1), "") }] = "has over 32 KiB",
      [repeated({ type = "NFC" }, 65)] = "has over 64 steps",
    } do
      raises({ folder .. "/tokenizer.json", cause }, tokenizer_with, folder, stages)
    end
  end)

  it("cannot make a text grow, or a pattern backtrack, without end", function()
    local folder = support.scratch_folder(finally)
    for stages, cause in pairs {
      [repeated(replace("a", "aaaa"), 60)] = "the normalizer makes the text over 64 times as long",
      [{ normalizer = replace("(a*)*\\1b?[^a]", "") }] = "fails on this text",
    } do
      local tokenizer = tokenizer_with(folder, stages)
      raises({ folder .. "/tokenizer.json", cause }, tokenizer.encode, tokenizer, ("a"):rep(40))
    end
  end)
end)

describe("metrics.jsonl", function()
  it("may have more experts than Lua can unpack", function()
    local folder, layer = support.scratch_folder(finally), '{"dropped":0,"unrouted":0,"load":[%s1]}'
    write_file(folder .. "/metrics.jsonl", '{"step":1,"routing":{"a":' .. layer:format(("0,"):rep(9000)) .. "}}\n")
    assert.matches("<title>expert 9000</title>", read_file(moe.Report(folder, { done = 1 }):close()), 1, true)
  end)

  it("is left as it is when a line is no record", function()
    local folder = support.scratch_folder(finally)
    for line, cause in pairs {
      ['{"step":-1}'] = "its step is no whole number",
      ['{"step":0.5}'] = "its step is no whole number",
      ['{"step":1,"loss":"n/a"}'] = "its 'loss' is no number",
      ['{"step":1,"routing":1}'] = "its routing is damaged",
      ['{"step":1,"routing":{"a":{"load":[1],"dropped":0}}}'] = "its routing is damaged",
      ['{"step":1,"routing":{"a":{"load":["a"],"dropped":0,"unrouted":0}}}'] = "its routing is damaged",
    } do
      write_file(folder .. "/metrics.jsonl", line .. "\n")
      raises({ "line 1 of " .. folder, cause }, moe.Report, folder, { done = 1 })
      assert.equal(line .. "\n", read_file(folder .. "/metrics.jsonl"))
    end
  end)
end)
