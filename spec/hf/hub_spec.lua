-- Downloading, from a hub that each test starts on loopback.
local checkpoints = require "spec.support.checkpoints"
local ffi = require "ffi"
local moe = require "moe"
local support = require "spec.support"

local quote, raises, read_file, write_file = support.quote, support.raises, support.read_file, support.write_file

ffi.cdef "int setenv(const char *, const char *, int), unsetenv(const char *);"

local CASE, COMMIT = "qwen2_moe_v4_sharded", ("c0ffee00"):rep(5)
local VARIABLES = "HF_ENDPOINT HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_TOKEN HUGGING_FACE_HUB_TOKEN "
  .. "HF_TOKEN_PATH HF_HUB_OFFLINE TRANSFORMERS_OFFLINE HF_HUB_DISABLE_IMPLICIT_TOKEN HF_HUB_DISABLE_SYMLINKS "
  .. "XDG_CACHE_HOME HOME BASE no_proxy"

local function set(name, value) return value and ffi.C.setenv(name, value, 1) or ffi.C.unsetenv(name) end

-- A bundle's host need not have libcurl.
local describe_with_curl = (pcall(require, "moe.http") or not io.open("BUNDLE")) and describe or pending

describe_with_curl("a model on the hub", function()
  local root, servers, before, waits, said, sleep, stderr

  local function start(log, storage)
    local command = "exec luajit spec/support/hub_server.lua %s %s %s"
    local pipe = assert(io.popen(command:format(quote(root .. "/files"), quote(root .. "/" .. log), storage or "")))
    local port, process = pipe:read("*n", "*n")
    table.insert(servers, { pipe = pipe, process = process })
    write_file(root .. "/" .. log, "")
    return "http://127.0.0.1:" .. port
  end

  local function count(pattern, log) return select(2, read_file(root .. "/" .. (log or "log")):gsub(pattern, "")) end
  local function cached(pattern) return (support.shell(("cd %s/home/hub && ls -d %s"):format(quote(root), pattern))) end

  local function loads(name, options)
    local recorded = checkpoints.recorded(CASE)
    support.close(moe.hf.load(name, options)(recorded["in.input_ids"]), recorded["out.logits"], 1e-4)
  end

  local function fail(...) write_file(root .. "/files/failures", table.concat({ ... }, "\n")) end
  local function clear_cache() support.shell("rm -rf " .. quote(root .. "/home")) end

  local function add_tokenizer()
    local files = root .. "/files/"
    support.shell(("cp spec/fixtures/tokenizers/gpt2/tokenizer.json %s"):format(quote(files)))
    support.shell("mkdir " .. quote(files .. "additional_chat_templates"))
    write_file(files .. "chat_template.jinja", "default")
    write_file(files .. "additional_chat_templates/tool_use.jinja", "tools")
  end

  local function templates()
    local files = moe.hf.tokenizer("test/plain").files
    return { files["chat_template.jinja"], files["additional_chat_templates/tool_use.jinja"] }
  end

  before_each(function()
    local http = require "moe.http"
    waits, said, sleep, stderr = {}, "", http.sleep, io.stderr
    http.sleep = function(seconds) table.insert(waits, seconds) end
    rawset(io, "stderr", { write = function(_, ...) said = said .. table.concat { ... } end })
    root, servers, before = support.shell("mktemp -d"):match("[^\n]+"), {}, {}
    support.shell(("cp -r %s %s/files"):format(checkpoints.folder(CASE), quote(root)))
    for name in VARIABLES:gmatch("%S+") do
      before[name] = os.getenv(name)
      set(name, nil)
    end
    set("no_proxy", "*")
    set("HF_HOME", root .. "/home")
    set("HF_ENDPOINT", start("log"))
  end)

  after_each(function()
    require("moe.http").sleep = sleep
    rawset(io, "stderr", stderr)
    for name in VARIABLES:gmatch("%S+") do
      set(name, before[name])
    end
    for _, server in ipairs(servers) do
      support.shell("kill " .. server.process)
      server.pipe:close()
    end
    support.shell("rm -rf " .. quote(root))
  end)

  it("lands in the standard cache, and is downloaded once", function()
    loads("test/plain")
    local repository = root .. "/home/hub/models--test--plain"
    assert.equal(COMMIT, read_file(repository .. "/refs/main"))
    local link = support.shell("readlink " .. quote(("%s/snapshots/%s/config.json"):format(repository, COMMIT)))
    assert.equal(
      "../../blobs/" .. support.shell("sha256sum <" .. quote(root .. "/files/config.json")):sub(1, 64) .. "\n",
      link
    )
    assert.equal(6, count("GET "))
    write_file(root .. "/log", "")
    loads("test/plain")
    loads("test/plain", { revision = COMMIT })
    assert.same({ 1, 0 }, { count("HEAD "), count("GET ") })
  end)

  it("comes from the cache when the hub is down or not to be asked", function()
    raises(
      { "neither a folder nor in the cache", "local_files_only" },
      loads,
      "test/plain",
      { local_files_only = true }
    )
    loads("test/plain")
    write_file(root .. "/files/down", "")
    loads("test/plain")
    raises({ "cannot be reached", "503" }, loads, "test/other")
    write_file(root .. "/log", "")
    set("HF_HUB_OFFLINE", "1")
    loads("test/plain")
    raises({ "the cache lacks tokenizer.json", "HF_HUB_OFFLINE" }, moe.hf.tokenizer, "test/plain")
    assert.equal(0, count("HTTP"))
  end)

  it("waits for a busy hub, longer each time or as long as it asks", function()
    for failure, wanted in pairs {
      ["5 HEAD /config.json 503"] = { 1, 2, 4, 8, 8 },
      ["1 HEAD /config.json 408"] = { 1 },
      ["2 HEAD /config.json 0"] = { 1, 2 },
      ["2 HEAD 00002.of 429 Retry-After: 7"] = { 8, 8 },
      ['1 HEAD /config.json 429 RateLimit: "resolvers";r=0;t=30'] = { 31 },
      ["1 HEAD /config.json 502 Retry-After: Fri, 31 Dec 1999 23:59:59 GMT"] = { 1 },
      ["3 GET 00002.of 429 Retry-After: 1"] = { 2, 2, 2 },
      ["4 GET 00002.of 0"] = { 1, 2, 4, 8 },
    } do
      clear_cache()
      fail(failure)
      waits = {}
      loads("test/plain")
      assert.same(wanted, waits, failure)
    end
    assert.matches("it answers 503; retry 5 of 5 in 8 s", said)
  end)

  it("does not wait for what will not change, or for hours", function()
    fail "1 GET 00002.of 403"
    raises({ "model-00002", "answers 403" }, loads, "test/plain")
    fail "1 HEAD /config.json 429 Retry-After: 86400"
    raises({ "answers 429", "a wait of 86400 s" }, loads, "test/other")
    assert.same({}, waits)
  end)

  it("never takes a busy hub for a missing file", function()
    add_tokenizer()
    fail("1 HEAD chat_template.jinja 429", "2 GET /api/ 503", "1 HEAD tool_use 0")
    assert.same({ "default", "tools" }, templates())
    support.shell(("cd %s/home/hub && rm -r */snapshots/*/*chat_template*"):format(quote(root)))
    fail "1 HEAD /tokenizer.json 503"
    assert.same({ "default", "tools" }, templates())
    for _, status in ipairs { 503, 0 } do
      clear_cache()
      fail("6 HEAD generation_config.json " .. status)
      raises({ "lacks generation_config.json", "cannot be reached" }, loads, "test/plain")
      assert.matches("No such file", cached("*/.no_exist/*/generation_config.json"))
    end
  end)

  it("is served from a full cache at once, whatever goes wrong", function()
    add_tokenizer()
    loads("test/plain")
    templates()
    for _, status in ipairs { "401 X-Error-Code: GatedRepo", "401", "403", "404", "429", "503", "200", "0" } do
      fail("99 . . " .. status)
      loads("test/plain")
      assert.same({ "default", "tools" }, templates())
    end
    assert.same({ {}, "" }, { waits, said })
  end)

  it("is served, with a warning, from a cache that has no notes of missing files", function()
    for i, revision in ipairs { "main", COMMIT } do
      for _, status in ipairs { "401 X-Error-Code: GatedRepo", "503", "200", "0" } do
        local name = ("test/copy%d%s"):format(i, status:match("%d+"))
        fail()
        loads(name)
        support.shell(("rm -r %s/home/hub/*/.no_exist"):format(quote(root)))
        fail("99 . . " .. status)
        said = ""
        loads(name, { revision = revision })
        assert.matches("what the cache lacks is taken not to exist", said)
      end
    end
  end)

  it("is served from a cache that cannot be written", function()
    loads("test/plain")
    -- Files in the place of these folders stop every write, even by root.
    local command = "cd %s/home/hub && for f in .locks models--test--plain/refs models--test--plain/.no_exist; do "
    support.shell(command:format(quote(root)) .. "rm -r $f && : >$f; done")
    loads("test/plain")
    assert.equal(6, count("GET "))
  end)

  it("gives a tokenizer although a file that it only carries cannot be cached", function()
    add_tokenizer()
    templates()
    write_file(root .. "/files/merges.txt", "a b")
    support.shell(("cd %s/home/hub && rm -r .locks */.no_exist && : >.locks"):format(quote(root)))
    assert.same({ "default", "tools" }, templates())
    assert.matches("merges.txt will not be saved", said)
  end)

  it("is cached without links, if asked", function()
    set("HF_HUB_DISABLE_SYMLINKS", "1")
    loads("test/plain")
    assert.equal("", (support.shell(("find %s/home -type l"):format(quote(root)))))
  end)

  it("comes from mirrors that answer otherwise than the hub", function()
    for _, name in ipairs { "unsized", "weak", "gzipped", "relative", "branches" } do
      loads("test/" .. name)
    end
    fail("9 HEAD /model.safetensors$ 403", "1 GET 00002.of 416")
    loads("test/plain")
    assert.matches("answers 403 for model.safetensors", said)
    add_tokenizer()
    for _, status in ipairs { 403, 200 } do
      fail("9 GET /api/ " .. status)
      assert.same({ "default" }, templates())
    end
  end)

  it("expands ~ and variables in paths as Python does", function()
    local function place(cache_dir)
      loads("test/plain", { cache_dir = cache_dir })
      local found =
        support.shell(("cd %s && find . -name models--test--plain -not -path '*.locks*'"):format(quote(root)))
      support.shell(("cd %s && rm -rf user base"):format(quote(root)))
      return found:match("^%./(.*)/models")
    end
    set("HOME", root .. "/user")
    set("BASE", root .. "/base")
    assert.equal("user/hf/$BASE", place("~/hf/$BASE"))
    set("HF_HOME", nil)
    assert.equal("user/.cache/huggingface/hub", place())
    set("XDG_CACHE_HOME", "${BASE}/xdg")
    assert.equal("base/xdg/huggingface/hub", place())
    set("HF_HOME", "$BASE/$NO_SUCH_NAME")
    assert.equal("base/$NO_SUCH_NAME/hub", place())
    set("HF_HUB_CACHE", "~/cache")
    assert.equal("user/cache", place())
    local home = support.shell("echo ~root"):match("[^\n]+")
    assert.equal(home .. "/hf", require("moe.hf.variables").cache("~root/hf"))
  end)

  it("goes on from where the connection broke", function()
    loads("test/flaky")
    assert.is_true(count("Range: bytes=5000%-") == 3 and count("Range: bytes=10000%-") > 0)
    loads("test/rangeless")
  end)

  it("never takes an interrupted download for the file, and resumes it in a later run", function()
    raises({ "stopped after 5000 of", "answers 500" }, loads, "test/stuck")
    assert.matches("^[^\n]*%x%.incomplete\n$", cached("*/blobs/*.*"))
    assert.matches("No such file", cached("*/snapshots/*/*.safetensors"))
    raises({ "the cache lacks model-0000" }, loads, "test/stuck", { local_files_only = true })
    write_file(root .. "/files/repaired", "")
    write_file(root .. "/log", "")
    loads("test/stuck")
    assert.same({ 5, 3 }, { count("GET [^\n]*safetensors "), count("Range: bytes=5000%-") })
  end)

  it("drops a file whose checksum is wrong", function()
    raises({ "damaged", "SHA-256" }, loads, "test/damaged")
    assert.matches("No such file", cached("*/blobs/*.incomplete"))
    assert.matches("No such file", cached("*/snapshots/*/*.safetensors"))
  end)

  it("sends the token to the hub alone", function()
    set("HF_ENDPOINT", start("log", start("storage log")))
    set("HF_TOKEN", "hf_secret")
    loads("test/stored")
    loads("test/moved")
    assert.equal(count("HTTP/1.1"), count("Authorization: Bearer hf_secret"))
    assert.same({ 6, 0 }, { count("GET ", "storage log"), count("hf_secret", "storage log") })
  end)

  it("finds the stored token, and never shows one", function()
    raises({ "gated", "HF_TOKEN" }, loads, "test/gated")
    for _, token in ipairs { "hf_wrong", "hf_wrong\r\nX-Injected: 1", { "hf_wrong" } } do
      local ok, message = pcall(loads, "test/gated", { token = token })
      assert.is_true(not ok and message:find("token") ~= nil and not message:find("hf_wrong"), message)
    end
    assert.equal(0, count("Injected"))
    support.shell("mkdir -p " .. quote(root .. "/home"))
    write_file(root .. "/home/token", "hf_secret\r\n")
    raises("gated", loads, "test/gated", { token = false })
    set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    raises("gated", loads, "test/gated")
    loads("test/gated", { token = true })
    clear_cache()
    write_file(root .. "/token", "hf_secret")
    set("HF_HUB_DISABLE_IMPLICIT_TOKEN", nil)
    set("BASE", root)
    set("HF_TOKEN_PATH", "$BASE/token")
    loads("test/gated")
  end)

  it("says what is wrong with a name, a revision or an answer", function()
    raises({ "test/absent is neither a folder nor an open model", "401" }, loads, "test/absent")
    raises("has no revision v2 #?", loads, "test/plain", { revision = "v2 #?" })
    assert.equal(1, count("/resolve/v2%%20%%23%%3F/config.json"))
    raises("no branch, tag or commit", loads, "test/plain", { revision = "a/../../b" })
    raises("there is no folder test/../plain", loads, "test/../plain")
    raises("redirects do not end", loads, "test/loop")
    raises("no usable ETag", loads, "test/strange")
    os.remove(root .. "/files/model-00002-of-00003.safetensors")
    raises("lacks the shard 'model-00002-of-00003.safetensors'", loads, "test/plain")
  end)
end)
