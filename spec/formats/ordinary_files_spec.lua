-- Files as people save them, the names that they give them, and their locales. text_spec.lua has CSV and TSV.
local checkpoints = require "spec.support.checkpoints"
local ffi = require "ffi"
local files = require "moe.formats.files"
local lfs = require "lfs"
local moe = require "moe"
local image_files = require "spec.support.image_files"
local support = require "spec.support"

local quote, read_file, write_file = support.quote, support.read_file, support.write_file

local function in_encoding(encoding, mark)
  return function(path, text)
    write_file(path .. ".utf8", (mark or "") .. text)
    local output, status =
      support.shell(("iconv -f UTF-8 -t %s %s >%s"):format(encoding, quote(path .. ".utf8"), quote(path)))
    assert(status == 0, output)
  end
end

local MARK = "\239\187\191"
local SAVERS = {
  ["a byte order mark and CRLF"] = function(path, text) write_file(path, MARK .. text:gsub("\n", "\r\n")) end,
  ["blank lines and no final newline"] = function(path, text)
    write_file(path, "\n" .. text:gsub("\n", "\n \n"):gsub("%s+$", ""))
  end,
  ["UTF-16"] = in_encoding("UTF-16LE", MARK),
  ["UTF-16 with no mark"] = in_encoding("UTF-16BE"),
  ["UTF-32"] = in_encoding("UTF-32LE", MARK),
}

local function resave(save, path) save(path, read_file(path)) end

for form, save in pairs(SAVERS) do
  describe("with " .. form, function()
    it("a model's config and index give the same model", function()
      local case = "qwen2_moe_v4_sharded"
      local folder, ids = checkpoints.copy(case, finally), checkpoints.inputs(case).input_ids
      local want = moe.hf.load(folder)(ids)
      for _, name in ipairs { "config.json", "generation_config.json", "model.safetensors.index.json" } do
        resave(save, folder .. "/" .. name)
      end
      support.equal(moe.hf.load(folder)(ids), want)
    end)

    it("metrics.jsonl gives the same records", function()
      local folder = support.scratch_folder(finally)
      local path, lines = folder .. "/metrics.jsonl", '{"step":1,"time":5,"qualité":0.5}\n{"step":2,"time":6}\n'
      save(path, lines)
      moe.Report(folder, { done = 2 })
      assert.equal(lines, read_file(path))
    end)

    it("CIFAR-10's classes have the same names", function()
      local folder = support.scratch_folder(finally)
      write_file(folder .. "/data_batch_1.bin", ("\0"):rep(3073))
      for _, name in ipairs { "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5", "test_batch" } do
        lfs.link(folder .. "/data_batch_1.bin", ("%s/%s.bin"):format(folder, name))
      end
      save(folder .. "/batches.meta.txt", "cat\ncrème brûlée \n")
      assert.same({ "cat", "crème brûlée" }, moe.data.read_folder(folder).classes)
    end)
  end)
end

describe("a text file", function()
  it("may be one long line", function()
    local path = support.scratch_folder(finally) .. "/corpus"
    write_file(path, ("a"):rep(2 ^ 24 + 1))
    assert.equal(2 ^ 24 + 2, #moe.data.read_text(path))
  end)

  it("gives UTF-8 even where its bytes only look like it", function()
    local path = support.scratch_folder(finally) .. "/text"
    write_file(path, "\237\160\128\n\224\128\128\n")
    assert.equal("í\194\160€\nà€€\n", moe.data.read_text(path))
  end)

  it("is closed once it has been read", function()
    local path = support.scratch_folder(finally) .. "/empty"
    write_file(path, "")
    collectgarbage("stop")
    local before = #files.list("/proc/self/fd")
    moe.data.read_text(path)
    moe.data.ClickLog(path, { batch_size = 1, buckets = 1 }):next()
    local after = #files.list("/proc/self/fd")
    collectgarbage("restart")
    assert.equal(before, after)
  end)
end)

local function click(count) return "1" .. (";" .. count):rep(13) .. (";a"):rep(26) .. "\n" end

-- Writes and reads each kind of file in a folder, and returns what is text in them.
local function round_trip(folder)
  local x, model = moe.tensor { 0.5, 1234.25 }, moe.hf.load(checkpoints.folder("qwen2"))
  moe.npy.save(folder .. "/x.npy", x)
  support.equal(moe.npy.load(folder .. "/x.npy"), x)
  moe.safetensors.save(folder .. "/x.safetensors", { x = x })
  support.equal(moe.safetensors.load(folder .. "/x.safetensors").x, x)
  moe.save(folder .. "/checkpoint", { rate = 1234.5 })
  assert.equal(1234.5, moe.load(folder .. "/checkpoint").rate)
  moe.hf.save(folder .. "/model", model)
  assert.same(model.config, moe.hf.load(folder .. "/model").config)

  image_files.write_folder(folder, 2)
  assert.same({ 2, 1, 7, 14 }, moe.data.read_folder(folder).images:shape())
  write_file(folder .. "/clicks", click("3.0") .. click("3,0") .. click("0.30e1"))
  local _, counts = moe.data.ClickLog(folder .. "/clicks", { batch_size = 3, buckets = 1 }):next()
  support.close(counts, moe.ones { 3, 13 } * math.log(4))

  moe.Report(folder):log(1, { loss = 0.25 })
  local report = moe.Report(folder, { done = 1, title = "A run" })
  report:log(2, { loss = 1234.5 })
  return {
    page = read_file(report:close()),
    metrics = read_file(folder .. "/metrics.jsonl"):gsub('"time":%d+', ""),
    config = read_file(folder .. "/model/config.json"),
    tensor = tostring(x),
  }
end

local function round_trip_in(folder, name)
  assert(lfs.mkdir(folder .. "/" .. name))
  return round_trip(folder .. "/" .. name)
end

describe("a path", function()
  it("may hold spaces, quotes, accents, and what a shell or a pattern would take for its own", function()
    local folder, name = support.scratch_folder(finally), [[l'été "2" $(exit 1) `x` 100%s [a-;?*\]]
    assert.same(round_trip_in(folder, "plain"), round_trip_in(folder, name))
    support.raises(name .. "/clicks", moe.npy.load, folder .. "/" .. name .. "/clicks")
  end)

  it("never reaches a shell, since the product starts no program", function()
    local calls = { "os%.execute", "popen", "%f[%w_]system%(", "%f[%w_]exec[lv]", "posix_spawn", "wordexp" }
    local sources = 0
    for _, folder in ipairs { "lua", "examples", "bindings", "runtime" } do
      for _, path in ipairs(lfs.attributes(folder) and files.below(folder) or {}) do
        local source = read_file(path)
        for _, call in ipairs(calls) do
          assert.is_nil(source:find(call), path)
        end
        sources = sources + 1
      end
    end
    assert.is_true(sources > 100)
  end)
end)

describe("a locale with a decimal comma", function()
  ffi.cdef "int setenv(const char *, const char *, int); int unsetenv(const char *); double atof(const char *);"

  -- A system need not have one, so it is made here. localedef complains of the categories that are left out.
  local function make_locale(folder)
    write_file(folder .. "/map", "<code_set_name> ANSI_X3.4-1968\nCHARMAP\n<U002C> \\x2c\n<U002E> \\x2e\nEND CHARMAP\n")
    write_file(
      folder .. "/rules",
      'LC_NUMERIC\ndecimal_point "<U002C>"\nthousands_sep "<U002E>"\ngrouping 3\nEND LC_NUMERIC\n'
    )
    support.shell(("cd %s && localedef -c -f ./map -i ./rules ./comma"):format(quote(folder)))
  end

  it("changes nothing that is read or written", function()
    local folder = support.scratch_folder(finally)
    local want = round_trip_in(folder, "point")
    make_locale(folder)
    ffi.C.setenv("LOCPATH", folder, 1)
    local locale = os.setlocale("comma", "numeric")
    ffi.C.unsetenv("LOCPATH")
    local half, done, got = ffi.C.atof("0,5"), pcall(round_trip_in, folder, "with a comma")
    os.setlocale("C", "numeric")
    assert.same({ "comma", 0.5 }, { locale, half })
    assert(done, got)
    assert.same(want, got)
  end)
end)
