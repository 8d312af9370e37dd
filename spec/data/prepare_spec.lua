-- From text and JSON Lines to token shards.
local corpora = require "spec.support.corpora"
local json = require "moe.formats.json"
local moe = require "moe"
local pieces = require "moe.data.prepare.pieces"
local records = require "moe.data.prepare.records"
local support = require "spec.support"

local prepare, texts, raises, write_file = corpora.prepare, corpora.texts, support.raises, support.write_file

local WORDS =
  { "the", "Quick", "isn't", "2024", "1234567", "größe", "世界。", "😀", "a_b", "(x+y)", "!?", "<s>", '\\"' }
local GAPS = { " ", " ", " ", "", "  ", "\n", " \n\n", "\t", ", " }

local function random_text(bytes, gaps)
  local parts, length = {}, 0
  while length < bytes do
    parts[#parts + 1] = WORDS[math.random(#WORDS)] .. gaps[math.random(#gaps)]
    length = length + #parts[#parts]
  end
  return table.concat(parts) .. "."
end

local function shell(command, ...)
  local output, status = support.shell(command:format(...))
  assert.equal(0, status, output)
  return output
end

describe("prepare_corpus", function()
  local folder, piece_bytes, record_bytes = nil, pieces.BYTES, records.MAX_BYTES

  -- Small pieces bring all that happens to a large file into a small one.
  before_each(function()
    folder = shell("mktemp -d"):match("[^\n]+")
    pieces.BYTES, records.MAX_BYTES = 4096, 8192
    math.randomseed(1)
  end)

  after_each(function()
    pieces.BYTES, records.MAX_BYTES = piece_bytes, record_bytes
    shell("rm -rf %s", folder)
  end)

  for _, style in ipairs { "gpt2", "llama2", "llama3", "metaspace", "mistral", "splits" } do
    it("gives a document in pieces the ids that it has whole, in the style " .. style, function()
      local tokenizer, lines, wanted = corpora.tokenizer(style), {}, {}
      local documents = { "short", random_text(40000, GAPS), random_text(20000, { "" }), random_text(5000, GAPS) }
      for i, text in ipairs(documents) do
        lines[i], wanted[i] = json.encode { text = text } .. "\n", tokenizer:encode(text)
      end
      local corpus = prepare(folder .. "/a.jsonl", table.concat(lines), { tokenizer = tokenizer, shard_tokens = 9000 })
      assert.same(wanted, corpora.documents(corpus))
      corpus = prepare(folder .. "/a.txt", documents[2] .. "\n", { tokenizer = tokenizer })
      assert.same({ tokenizer:encode(documents[2] .. "\n") }, corpora.documents(corpus))
    end)
  end

  it("ends each document with the end token, and keeps the tokenizer", function()
    shell("cp spec/fixtures/tokenizers/gpt2/tokenizer.json %s", folder)
    write_file(folder .. "/tokenizer_config.json", '{"eos_token": "<end>"}')
    local tokenizer, text = moe.hf.tokenizer(folder), "a<end>b\n"
    local corpus = prepare(folder .. "/a", text, { tokenizer = tokenizer })
    assert.same({ tokenizer:encode(text .. "<end>") }, corpora.documents(corpus))
    assert.same(tokenizer:encode(text), moe.hf.tokenizer(corpus.tokenizer_folder):encode(text))
    corpus = prepare(folder .. "/b", text, { tokenizer = tokenizer, append_eos = false, split_special_tokens = true })
    assert.same({ tokenizer:encode(text, { split_special_tokens = true }) }, corpora.documents(corpus))
    raises("append_eos needs a tokenizer with an eos_token", prepare, folder .. "/c", text, { append_eos = true })
  end)

  it("stores ids beyond 65,535", function()
    local definition = json.decode(corpora.tokenizer().files["tokenizer.json"])
    definition.model.vocab.ab, definition.model.merges = 70000, { "a b" }
    write_file(folder .. "/tokenizer.json", json.encode(definition))
    local corpus = prepare(folder .. "/a", "abc", { tokenizer = moe.hf.tokenizer(folder) })
    assert.same({ { 70000, 99, 10 } }, corpora.documents(corpus))
  end)

  it("takes a file, a paragraph or a line for a document, of any length", function()
    local documents = { paragraph = {}, line = {} }
    for i, bytes in ipairs { 5, 30000, 4090, 4096, 1, 9000, 17000 } do
      documents.line[i] = random_text(bytes, { " " })
      documents.paragraph[i] = documents.line[i] .. "\n" .. random_text(bytes, { " ", "\n" })
    end
    for kind, separator in pairs { line = "\r\n\r\n", paragraph = "\n \t\n\n" } do
      local text = "\239\187\191\n" .. table.concat(documents[kind], separator)
      assert.same(documents[kind], texts(prepare(folder .. "/" .. kind, text, { document = kind })))
    end
    shell("cd %s && mkdir -p in/sub && echo b >in/sub/2 && echo a >in/1 && : >in/empty && echo x >in/.hidden", folder)
    for _ = 1, 2 do
      local corpus = moe.data.prepare_corpus(folder .. "/in", folder .. "/in/out", { tokenizer = corpora.tokenizer() })
      assert.same({ "a\n", "b\n" }, texts(corpus))
    end
  end)

  it("reads a long record whose escapes are cut anywhere", function()
    local escaped, plain = [[\ud83d\ude00\\\"\u00e9é\n\\u0041 ]], '😀\\"éé\n\\u0041 '
    for shift = 0, #escaped do
      local start = ('{"meta": {"text": "no"}, "pad": "%s", "text" : "'):format(("x"):rep(shift))
      local line = start .. escaped:rep(500) .. '", "after": [1]}\n{"text": "next"}'
      assert.same({ plain:rep(500), "next" }, texts(prepare(folder .. "/a.jsonl", line, { overwrite = true })))
    end
  end)

  -- A bundle's host need not have these.
  local has_compressors = select(2, support.shell("zstd -V && xz -V && command -v bzip2")) == 0
  local with_compressors = (not io.open("BUNDLE") or has_compressors and pcall(require("ffi").load, "libarchive.so.13"))
      and it
    or pending
  with_compressors("reads gzip, zstd, xz and bzip2, also of several streams, and refuses a cut one", function()
    local text = random_text(30000, GAPS) .. "\n"
    write_file(folder .. "/plain", text)
    for _, program in ipairs { "gzip", "zstd", "xz", "bzip2" } do
      local path = folder .. "/" .. program
      shell("%s -c <%s/plain >%s.1 && cat %s.1 %s.1 >%s", program, folder, path, path, path, path)
      local packed = support.read_file(path)
      assert.same({ text .. text }, texts(prepare(path, packed)))
      assert.equal(text .. text, moe.data.read_text(path))
      raises(
        { path .. ".cut", program .. " data is damaged or cut short" },
        prepare,
        path .. ".cut",
        packed:sub(1, -30)
      )
      shell("%s -c </dev/null >%s.empty", program, path)
      assert.equal("", moe.data.read_text(path .. ".empty"))
    end
  end)

  it("reports a malformed record with its file and line, or skips it", function()
    local path, good = folder .. "/a.jsonl", ('{"text": "some words"}\n'):rep(500)
    local long = '{"text": "' .. ("word "):rep(5000)
    local before = good .. long .. '"}\n\n// a comment\n{"text": null}\n' .. good
    for line, cause in pairs {
      ['{"text": "cut'] = "the line is not JSON",
      ['"text"'] = "the record is no object",
      ["["] = "the line starts an array",
      ['{"text": 5}'] = "the record's 'text' is no string",
      ['{"body": "a", "id": 1}'] = "the record has no key 'text', but {body, id}",
      ['{"text": "caf\233 ñ ñ"}'] = "the UTF-8 text is damaged",
      [long] = "the line is not JSON",
      [long .. '\\q"}'] = "the line is not JSON",
      [long .. '", "text": "b"}'] = "the record has its text twice",
      ['{"other": "' .. ("x"):rep(20000) .. '", "text": "a"}'] = "the line has over",
    } do
      for workers = 1, 2 do
        raises(path .. ":1005: " .. cause, prepare, path, before .. line .. "\n" .. good .. "{", { workers = workers })
      end
    end
    write_file(path, '{"body": "a"}\n{\n{"body": "b"}\n')
    local output = shell("./run prepare %s --out %s/out --text-key body --skip-bad-records", path, folder)
    assert.matches("skipped " .. path .. ":2: the line is not JSON", output, 1, true)
    assert.matches("/out has 2 tokens in 2 documents\n$", output)
  end)

  it("refuses what it would misread or ignore", function()
    raises({ "/a looks like JSON Lines" }, prepare, folder .. "/a", '{"text": "a"}\n')
    assert.same({ "a" }, texts(prepare(folder .. "/a", '{"text": "a"}\n', { format = "jsonl" })))
    raises("/b.parquet is a .parquet file", prepare, folder .. "/b.parquet", "PAR1")
    raises("text_key is for the format 'jsonl'", prepare, folder .. "/c", "a", { text_key = "body" })
    raises("document is for the format 'text'", prepare, folder .. "/d.json.gz", "{}", { document = "line" })
    raises("/e has no text", prepare, folder .. "/e", " \n")
    local options = { tokenizer = corpora.tokenizer(), overwrite = true }
    raises("neither empty nor a corpus", moe.data.prepare_corpus, folder .. "/c", folder, options)
    raises(folder .. "/missing: No such file", moe.data.prepare_corpus, folder .. "/missing", folder .. "/f", options)
  end)

  it("keeps a finished corpus, unless told to overwrite it with another", function()
    local path = folder .. "/a"
    local function again(options)
      options.tokenizer = options.tokenizer or corpora.tokenizer()
      return moe.data.prepare_corpus(path, path .. ".out", options)
    end
    prepare(path, "one\ntwo\n", { shard_tokens = 3 })
    assert.equal(8, again({ shard_tokens = 3, overwrite = true, on_progress = error }).num_tokens)
    raises("a.out was prepared with shard_tokens = 3, not 4", again, { shard_tokens = 4 })
    raises("a.out was prepared with another tokenizer", again, { tokenizer = corpora.tokenizer("gpt2") })
    write_file(path, "new\n")
    raises("a.out was prepared with other inputs", again, { shard_tokens = 3 })
    assert.same({ "new\n" }, texts(again { overwrite = true }))
    assert.equal("corpus.json\nshard-00001.safetensors\ntokenizer\n", shell("ls -A %s.out", path))
  end)

  describe("after a stop", function()
    local SCRIPT = [[
      local ffi, moe = require "ffi", require "moe"
      ffi.cdef "int raise(int);"
      require("moe.data.prepare.pieces").BYTES = 4096
      local folder, out, workers, renames, rename = arg[1], arg[2], tonumber(arg[3]), tonumber(arg[4]), os.rename
      function os.rename(...)
        renames = renames - 1
        if renames == 0 then ffi.C.raise(9) end
        return rename(...)
      end
      local options = { tokenizer = moe.hf.byte_tokenizer(), workers = workers, shard_tokens = 15000 }
      moe.data.prepare_corpus(folder .. "/in", folder .. "/" .. out, options)]]

    it("goes on to the same files from a kill before any rename, with any number of workers", function()
      shell("mkdir %s/in", folder)
      write_file(folder .. "/in/1.txt", random_text(40000, GAPS))
      write_file(folder .. "/in/2.jsonl", ('{"text": "some words"}\n'):rep(3000))
      write_file(folder .. "/in/3.txt", "short")
      shell("gzip %s/in/2.jsonl", folder)
      write_file(folder .. "/prepare.lua", SCRIPT)
      local function run(out, workers, renames)
        local command = "luajit %s/prepare.lua %s %s %d %d"
        return select(2, support.shell(command:format(folder, folder, out, workers, renames)))
      end
      assert.equal(0, run("whole", 1, 0))
      local kills = 0
      while run("out" .. kills, 2, kills + 1) ~= 0 do
        if kills > 0 then raises("is not finished", moe.data.Corpus, folder .. "/out" .. kills) end
        assert.equal(0, run("out" .. kills, 1 + kills % 3, 0))
        shell("diff -r %s/whole %s/out%d", folder, folder, kills)
        kills = kills + 1
      end
      assert.equal(3 + 2 * 5, kills) -- The index and the tokenizer's two files, and then each shard and the index.
    end)

    it("goes on once a bad record is mended, but not if what is done has changed", function()
      local path, good = folder .. "/a.jsonl", ('{"text": "some words"}\n'):rep(2000)
      local function options(on_progress) return { shard_tokens = 7000, on_progress = on_progress } end
      raises("a.jsonl:2001:", prepare, path, good .. "{\n", options())
      raises(
        "a.jsonl has changed in the part that is tokenized",
        prepare,
        path,
        good:gsub("some", "same", 1),
        options()
      )
      local changed = good:sub(1, 1395 * 23) .. good:sub(1395 * 23 + 1):gsub("some", "same", 1)
      raises("have changed where the last shard", prepare, path, changed, options())
      local first
      local corpus =
        prepare(path, good .. '{"text": "end"}', options(function(_, _, tokens) first = first or tokens end))
      assert.is_true(first >= 14000)
      assert.equal(("some words"):rep(2000) .. "end", table.concat(texts(corpus)))
      assert.equal(2001, corpus.num_documents)
    end)

    it("reports a worker that has died", function()
      local tokenizer, ffi = moe.hf.byte_tokenizer(), require "ffi"
      ffi.cdef "int raise(int);"
      tokenizer:_fingerprint()
      function tokenizer._encode_packed() ffi.C.raise(9) end
      local options = { tokenizer = tokenizer, workers = 2, document = "line" }
      raises("a worker has ended before its job (Killed)", prepare, folder .. "/a", ("word\n"):rep(5000), options)
    end)
  end)
end)
