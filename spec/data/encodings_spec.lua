local moe = require "moe"
local support = require "spec.support"

describe("a text's encoding", function()
  local folder, path

  before_each(function()
    folder = support.shell("mktemp -d"):match("[^\n]+")
    path = folder .. "/text"
  end)
  after_each(function() support.shell("rm -r " .. support.quote(folder)) end)

  local function save(text, encoding)
    support.write_file(path .. ".utf8", text)
    local output, status = support.shell(("iconv -f UTF-8 -t %s %s.utf8 >%s"):format(encoding, path, path))
    assert(status == 0, output)
    return path
  end

  it("need not be given for Unicode or Windows-1252, wherever the first accent is", function()
    for _, ascii in ipairs { 0, 2 ^ 15, 2 ^ 16 - 1, 2 ^ 17 + 5 } do
      local text = ("a"):rep(ascii) .. "é „groß“ €5\nGröße café naïve\n"
      for encoding in ("UTF-8 UTF-16 UTF-16LE UTF-16BE UTF-32 UTF-32LE UTF-32BE WINDOWS-1252"):gmatch("%S+") do
        assert(text == moe.data.read_text(save(text, encoding)), encoding .. " after " .. ascii)
      end
    end
  end)

  it("is one for the whole file, so a stray byte or a line in another is an error", function()
    for content, message in pairs {
      ["Größe café naïve \195\n"] = ":1: the UTF-8 text is damaged",
      ["a\n\233\ncafé\n"] = ":2: the UTF-8 text is damaged",
      ["é\n" .. ("a\n"):rep(70000) .. "\244\144\128\128\n"] = ":70002: the UTF-8 text is damaged",
      ["d\233j\224 vu\n" .. ("a\n"):rep(70000) .. "café\n"] = ":70002: the text is neither UTF-8 nor Windows-1252",
    } do
      support.write_file(path, content)
      support.raises({ path .. message, "`encoding`" }, moe.data.read_text, path)
    end
  end)

  it("must be given for another script", function()
    for encoding, text in pairs {
      ["WINDOWS-1251"] = "Привет\n",
      SHIFT_JIS = "こんにちは\n",
      ["KOI8-R"] = "Привет мир\n",
    } do
      support.raises({ path, "may be " .. encoding, "`encoding`" }, moe.data.read_text, save(text, encoding))
      local long = text:rep(20000)
      assert(long == moe.data.read_text(save(long, encoding), { encoding = encoding }), encoding)
    end
    assert.equal("שלום\n", moe.data.read_text(save("שלום", "CP1255"), { encoding = "CP1255" }))
  end)

  it("is doubted aloud if it may be another Latin one", function()
    save("Zażółć gęślą jaźń, to jest polski tekst\n", "WINDOWS-1250")
    local output = support.shell(("luajit -e 'require(\"moe\").data.read_text(%q)'"):format(path))
    assert.matches("is read as Windows%-1252, but may be WINDOWS%-1250.*`encoding`", output)
  end)

  it("is an option of every reader", function()
    local options = { encoding = "WINDOWS-1251" }
    assert.same({ "да" }, moe.data.read_labelled(save("label,text\nда,нет\n", "CP1251"), options).classes)
    assert.equal(
      "Привет",
      moe.data.read_fortunes(save("Привет\n%\n", "CP1251") and folder, options).texts:at(0)
    )
    local function ids(encoding)
      save("1" .. ("\t1"):rep(13) .. ("\tПривет"):rep(26), encoding)
      return (select(3, moe.data.ClickLog(path, { batch_size = 1, buckets = 1e6, encoding = encoding }):next()))
    end
    support.equal(ids("CP1251"), ids("UTF-8"))
    support.raises("no encoding 'nope'", moe.data.read_text, path, { encoding = "nope" })
    support.raises(":1: the ASCII text is damaged", moe.data.read_text, path, { encoding = "ASCII" })
  end)
end)
