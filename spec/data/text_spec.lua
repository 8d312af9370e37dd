-- Reading labelled texts and click logs, hashing n-grams, and AUC.
local moe = require "moe"
local support = require "spec.support"

local function saved(finally, content)
  local path = support.scratch_folder(finally) .. "/data"
  support.write_file(path, content)
  return path
end

local function recoded(path, command)
  local output, status = support.shell(("%s <%s >%s.new"):format(command, path, path))
  assert(status == 0, output)
  return path .. ".new"
end

local function listed(data)
  local rows = {}
  for i, label in ipairs(data.labels:totable()) do
    rows[i] = { data.classes[label + 1], data.texts:at(i - 1) }
  end
  return rows
end

describe("labelled texts", function()
  local CLEAN = 'id,text,label\n1,"one, ""two""\nthree",b\n2,café €5,a\n3,,b\n'
  local ROWS = { { "b", 'one, "two"\nthree' }, { "a", "café €5" }, { "b", "" } }

  for name, content in pairs {
    ["a clean file"] = CLEAN,
    ["a byte order mark and CRLF"] = "\239\187\191" .. CLEAN:gsub("\n", "\r\n"),
    ["CR alone, and none at the end"] = CLEAN:gsub("\n", "\r"):sub(1, -2),
    ["blank rows and a repeated header"] = CLEAN:gsub("\n2", "\n\n,,\nid,text,label\n2") .. "\n \n",
    ["a title above the header"] = "Reviews\n\n" .. CLEAN,
    ["semicolons"] = 'sep=;\nID;Text;Label\n1;"one, ""two""\nthree";b\n2;café €5;a\n3;;b\n',
    ["tabs"] = 'label\ttext\nb\t"one, ""two""\nthree"\na\tcafé €5\nb\t\n',
    ["spaces and empty columns"] = 'text , label,,\n "one, ""two""\nthree" , b,,\ncafé €5 ,"a" ,,\n,b\n',
  } do
    it(
      "are the same with " .. name,
      function() assert.same(ROWS, listed(moe.data.read_labelled(saved(finally, content)))) end
    )
  end

  it("are the same in any usual encoding, or gzipped", function()
    local path = saved(finally, CLEAN)
    for _, encoding in ipairs { "UTF-16", "UTF-16LE", "UTF-16BE", "WINDOWS-1252" } do
      assert.same(ROWS, listed(moe.data.read_labelled(recoded(path, "iconv -f UTF-8 -t " .. encoding))))
    end
    assert.same(ROWS, listed(moe.data.read_labelled(recoded(path, "gzip"))))
  end)

  it("survive the cuts between the reader's chunks", function()
    local path = saved(finally, "label,text\r\n" .. ("x,a😀\r\n"):rep(40000))
    for _, file in ipairs { path, recoded(path, "iconv -f UTF-8 -t UTF-16") } do
      local texts = moe.data.read_labelled(file).texts
      local ids = texts:ngrams(moe.arange(texts.count, { device = "cpu" }), { buckets = 2 ^ 30, max_chars = 0 })
      assert.same({ 40000, 40000, ids:max():item() }, { texts.count, #ids, ids:min():item() })
    end
  end)

  it("keep the stray quotes of a file with tabs", function()
    local path = saved(finally, 'x\t"Go, he said\ny\tand, left"\nx\t"So" what\n')
    local rows = listed(moe.data.read_labelled(path, { label_column = 1, text_column = 2 }))
    assert.same({ { "x", '"Go, he said' }, { "y", 'and, left"' }, { "x", '"So" what' } }, rows)
  end)

  it("take columns by name", function()
    local path = saved(finally, "Stars,Opinion\n5,good\n")
    assert.same(
      { { "5", "good" } },
      listed(moe.data.read_labelled(path, { label_column = "stars", text_column = "Opinion" }))
    )
    support.raises({ "no columns 'label' and 'text'", "Stars,Opinion" }, moe.data.read_labelled, path)
  end)

  it("are the same in JSON Lines, or in a JSON array", function()
    local lines = {
      [[{"id": 1, "Text": "one, \"two\"\nthree", "label": "b"}]],
      [[{"label": " a", "Text": "caf\u00e9 €5", "more": [1]}]],
      [[{"Text": null, "label": "b"}]],
    }
    for _, content in ipairs {
      table.concat(lines, "\n"),
      "// exported\n" .. table.concat(lines, "\n"),
      "\239\187\191\r\n" .. table.concat(lines, "\r\n\r\n"),
      "[\n" .. table.concat(lines, ",\n") .. "]",
    } do
      local path = saved(finally, content)
      assert.same(ROWS, listed(moe.data.read_labelled(path)))
      assert.same(ROWS, listed(moe.data.read_labelled(recoded(path, "gzip"))))
    end
    local path = saved(finally, '{"stars": 5, "why": "good"}\n{"stars": true, "why": 0.5}\n')
    local rows = listed(moe.data.read_labelled(path, { label_column = "stars", text_column = "why" }))
    assert.same({ { "5", "good" }, { "true", "0.5" } }, rows)
  end)

  it("in JSON Lines are refused with the line and the cause", function()
    local first = '{"label": "a", "text": "b"}\n\n'
    local path = saved(finally, first)
    support.raises("keys have no positions", moe.data.read_labelled, path, { label_column = 1, text_column = 2 })
    support.raises("has no delimiter", moe.data.read_labelled, path, { delimiter = "," })
    for content, message in pairs {
      [first .. '{"label": "a", "text": "b'] = ":3: the line is not JSON",
      [first .. '{"label": "a"}'] = ":3: the object has no 'text'",
      [first .. '{"label": null, "text": "b"}'] = ":3: the label is empty",
      [first .. '{"label": ["a"], "text": "b"}'] = ":3: 'label' is an array",
      [first .. '{"label": 9007199254740993, "text": "b"}'] = ":3: the number in 'label' is too large",
      ["```jsonl\n" .. first] = ":1: the line is not JSON",
      [first .. "[1]"] = ":3: a record must be a JSON object",
      ['{"kind": "a", "text": "b"}'] = ":1: found no keys 'label' and 'text' among 'kind, text'",
      ['{"label": "a", "Label": "c", "text": "b"}'] = ":1: several keys are spelt like",
    } do
      support.write_file(path, content)
      support.raises(path .. message, moe.data.read_labelled, path)
    end
  end)

  it("by position never take a header for a class", function()
    local function read(content, header)
      return listed(
        moe.data.read_labelled(saved(finally, content), { label_column = 1, text_column = 2, header = header })
      )
    end
    local body, rows = "x,a\ny,b\nx,c\n", { { "x", "a" }, { "y", "b" }, { "x", "c" } }
    assert.same(rows, read(body))
    assert.same(rows, read("Label,words\n" .. body))
    assert.same(rows, read("kind,text\n" .. body .. "kind,text\n"))
    assert.same({ { "5", "good" } }, read("Stars,Opinion\n5,good\n"))
    support.raises({ "only the first row has the label 'kind'", "--header" }, read, "kind,words\n" .. body)
    assert.same(rows, read("kind,words\n" .. body, true))
    assert.same({ { "label", "text" }, unpack(rows) }, read("label,text\n" .. body, false))
    assert.same({ { '{"a": 1}', "b" } }, read('{"a": 1}\tb\n'))
  end)

  it("report a malformed line with its number", function()
    local path = saved(finally, "")
    for content, message in pairs {
      [CLEAN .. "4,a, b,c\n"] = ":6: the line has 4 fields, but the first has 3",
      [CLEAN .. "4\n"] = ":6: the line has 1 field,",
      [CLEAN .. "\n4,text,\n"] = ":7: the label is empty",
      [CLEAN .. '4,"open,a\n5,b,c\n'] = ":6: a quote is never closed",
      [CLEAN .. '4,"a"b,a\n'] = ":6: text follows a closing quote",
      [CLEAN .. "4,\0,a\n"] = ":6: the line holds a zero byte",
      [CLEAN .. "4,\129,a\n"] = ":6: the UTF-8 text is damaged",
      [CLEAN .. (","):rep(2 ^ 16)] = ":6: the line has over 65536 fields",
      ["\255\254a\0b"] = "UTF-16LE text is damaged",
      ["label,text,Text\na,b,c\n"] = "columns 2 and 3 are both named 'text'",
      ["label,text\n"] = "there are no texts",
      [""] = "there are no texts",
    } do
      support.write_file(path, content)
      support.raises({ path, message }, moe.data.read_labelled, path)
    end
    support.write_file(path, CLEAN)
    support.raises("cut short", moe.data.read_labelled, recoded(path, "(gzip | head -c 40)"))
    support.raises("No such file", moe.data.read_labelled, path .. ".missing")
  end)

  it("come from a folder of fortunes", function()
    local folder = support.scratch_folder(finally)
    support.write_file(folder .. "/work", "First\n100% sure\n%\n%\nSecond\r\n%\r\n")
    support.write_file(folder .. "/art", "%\nThird")
    support.write_file(folder .. "/art.dat", "\0\0")
    local rows = { { "art", "Third" }, { "work", "First\n100% sure" }, { "work", "Second" } }
    assert.same(rows, listed(moe.data.read_fortunes(folder)))
  end)
end)

describe("hashed n-grams", function()
  local function hashed(text, options)
    options.buckets = 2 ^ 40
    return moe.data.Texts({ text }):ngrams(moe.tensor({ 0 }, { dtype = "int64" }), options):totable()
  end

  it("count runs of words, and of characters within a word's marks", function()
    assert.equal(4 + 3, #hashed("to be, or", { max_chars = 0 }))
    assert.equal(4 + 3, #hashed("café", { word_ngrams = 0, min_chars = 3, max_chars = 4 }))
    assert.equal(0, #hashed(" \n", {}))
  end)

  it("ignore case and spacing, but not order", function()
    assert.same(hashed("big cat", {}), hashed(" BIG\194\160\n Cat", {}))
    assert.not_equal(hashed("big cat", { max_chars = 0 })[2], hashed("cat big", { max_chars = 0 })[2])
    local three = { word_ngrams = 0, min_chars = 3, max_chars = 3 }
    assert.equal(hashed("cat", three)[3], hashed("hat", three)[3])
    assert.not_equal(hashed("cat", three)[2], hashed("cat", { word_ngrams = 1, max_chars = 0 })[1])
  end)

  -- Worked out apart from this code, by the definition in runtime/io/hash.h.
  it("never change", function() assert.same({ 170151208189 }, hashed("moe", { word_ngrams = 1, max_chars = 0 })) end)

  it("make a bag of each chosen text", function()
    local texts, options = moe.data.Texts { "a b", "", "c" }, { buckets = 7, max_chars = 0 }
    local ids, offsets = texts:ngrams(moe.tensor({ 2, 1, 0, 2 }, { dtype = "int32" }), options)
    assert.same({ 0, 1, 1, 4 }, offsets:totable())
    assert.is_true(#ids == 5 and ids:max():item() < 7)
    support.raises("text 3 is out of range", texts.ngrams, texts, moe.tensor({ 3 }, { dtype = "int64" }), options)
    support.raises("at most 16", texts.ngrams, texts, offsets, { buckets = 7, word_ngrams = 17 })
  end)
end)

describe("a click log", function()
  local function line(label, count, category)
    return label .. ("\t" .. count):rep(13) .. ("\t" .. category):rep(26) .. "\n"
  end
  local CLEAN = line(1, 3, "68fd1e64") .. line(0, "", "") .. line(0, -1, "68fd1e64")

  local function batches(path)
    local log, all = moe.data.ClickLog(path, { batch_size = 2, buckets = 2 ^ 30 }), {}
    for labels, counts, ids in log.next, log do
      all[#all + 1] = { labels:totable(), counts:totable(), ids:totable() }
    end
    return all
  end

  it("streams batches of labels, counts and ids", function()
    local first, second, third = unpack(batches(saved(finally, CLEAN)))
    assert.same({ { 1, 0 }, { 0 } }, { first[1], second[1], third })
    assert.near(math.log(4), first[2][1][13], 1e-6)
    assert.same({ 0, 0 }, { first[2][2][1], second[2][1][1] })
    assert.same(first[3][1], second[3][1])
    assert.not_equal(first[3][1][1], first[3][1][2])
    assert.not_equal(first[3][1][1], first[3][2][1])
  end)

  it("is the same as a spreadsheet saves it", function()
    local path = saved(finally, CLEAN)
    local want = batches(path)
    assert.same(want, batches(recoded(path, "(iconv -t UTF-16 | gzip)")))
    local csv = (line("Label", "I", "C") .. CLEAN):gsub("\t3", "\t3.0"):gsub("68fd1e64", '"68FD1E64"'):gsub("\t", ",")
    support.write_file(path, "\239\187\191" .. csv:gsub("\n", "\r\n") .. "\r\n")
    assert.same(want, batches(path))
  end)

  it("may have a title above its header, and another delimiter within a field", function()
    local path = saved(finally, (CLEAN:gsub("68fd1e64", "a;b")))
    local want, csv = batches(path), (line("LABEL", "I", "C") .. CLEAN:gsub("68fd1e64", "a;b")):gsub("\t", ",")
    for _, title in ipairs { "sep=,\n", '"Clicks\n\nof May\n', "Clicks" .. (","):rep(39) .. "\n" } do
      support.write_file(path, title .. csv)
      assert.same(want, batches(path))
    end
    support.write_file(path, "1,2\n" .. CLEAN .. csv)
    support.raises(path .. ":1: a click has 40 fields", batches, path)
  end)

  it("reports a malformed line with its number", function()
    local path = saved(finally, "")
    for content, message in pairs {
      [line(2, 1, "a")] = ":5: the label must be 0 or 1, not '2'",
      [line(1, "many", "a")] = ":5: field 2 must be empty or a whole number in plain digits, not 'many'",
      [line(1, "nan", "a")] = ":5: field 2 must be empty or a whole number",
      [line(1, "2.000", "a")] = ":5: field 2 must be empty or a whole number",
      [("x"):rep(2 ^ 24 + 1)] = ":5: the line is over 16 MiB",
      ["1\t2\t3\n"] = ":5: a click has 40 fields (a label, 13 counts and 26 categories), but this line has 3",
      [line(1, 1, "a"):gsub("\t", ","):gsub("a\n", '"a\n')] = ":5: a quote is never closed",
      [line(1, 1, "a\tb")] = ":5: a click has 40 fields",
    } do
      support.write_file(path, CLEAN .. "\n" .. content)
      support.raises(path .. message, batches, path)
    end
  end)

  it("resumes from its state", function()
    local path, options = saved(finally, CLEAN), { batch_size = 2, buckets = 9 }
    local log, resumed = moe.data.ClickLog(path, options), moe.data.ClickLog(path, options)
    log:next()
    resumed:load_state_dict(log:state_dict())
    support.equal(select(3, resumed:next()), (select(3, log:next())))
    support.raises("ends before batch 3", resumed.load_state_dict, resumed, { batches = 3, batch_size = 2 })
  end)
end)

describe("roc_auc", function()
  it("is the share of pairs in the right order, with ties as half", function()
    local scores, labels = moe.randint(6, { 50 }, { seed = 1 }):float(), moe.randint(2, { 50 }, { seed = 2 })
    local above = scores[labels:eq(1)]:unsqueeze(2) - scores[labels:eq(0)]
    assert.near((above:sign():mean():item() + 1) / 2, moe.roc_auc(scores, labels), 1e-6)
    support.raises("both positive and negative", moe.roc_auc, scores, labels * 0)
  end)
end)
