-- Tokenizers. spec/fixtures/record.py made the small ones, and recorded what the tokenizers package gives for them.
local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local support = require "spec.support"

local raises = support.raises

local FOLDER = "spec/fixtures/tokenizers/"

-- A bundle's host need not have the libraries.
local with_oniguruma = (pcall(require, "moe.unicode") or not io.open("BUNDLE")) and describe or pending

local function streamed(tokenizer, ids)
  local decode, pieces = tokenizer:decode_stream(), {}
  for i, id in ipairs(ids) do
    pieces[i] = decode(id)
  end
  return table.concat(pieces) .. decode(), pieces
end

for _, style in ipairs { "gpt2", "llama3", "splits", "llama2", "mistral", "metaspace" } do
  with_oniguruma("a tokenizer in the style " .. style, function()
    it("encodes and decodes as recorded, at once or as a stream", function()
      local tokenizer = moe.hf.tokenizer(FOLDER .. style)
      for _, case in ipairs(checkpoints.read_json(FOLDER .. style .. "/cases.json")) do
        local backwards = {}
        for i, id in ipairs(case.ids) do
          backwards[#case.ids + 1 - i] = id
        end
        assert.same(case.ids, tokenizer:encode(case.text), case.text)
        assert.equal(case.decoded, tokenizer:decode(case.ids))
        assert.equal(case.backwards, tokenizer:decode(backwards, { skip_special_tokens = true }))
        assert.equal(case.decoded, (streamed(tokenizer, case.ids)))
        local bytes = {}
        for i, id in ipairs(case.ids) do
          bytes[i] = tokenizer:_bytes_of(id)
        end
        assert.equal(case.decoded:match("^ *(.*)"), table.concat(bytes):match("^ *(.*)"))
      end
    end)
  end)
end

with_oniguruma("a tokenizer", function()
  local function edited(folder, change)
    support.write_file(folder .. "/tokenizer.json", support.read_file(FOLDER .. "llama3/tokenizer.json"))
    checkpoints.edit_json(folder .. "/tokenizer.json", change)
    return moe.hf.tokenizer(folder)
  end

  it("of bytes gives the bytes, and holds back a character until it is whole", function()
    local tokenizer = moe.hf.byte_tokenizer()
    assert.same({ 97, 32, 0, 226, 130, 172 }, tokenizer:encode("a \0€"))
    assert.same({ "a", "", "", "€", "b" }, select(2, streamed(tokenizer, { 97, 226, 130, 172, 98 })))
    assert.equal("a\239\191\189", (streamed(tokenizer, { 97, 226, 130 })))
    assert.equal("hi", tokenizer:decode(moe.tensor({ { 104, 105, 300 } }, { dtype = "int64" })))
    assert.equal(256, tokenizer.vocab_size)
  end)

  it("streams on at once after a long run of stray bytes, or of tokens with no text", function()
    local function pieces_after(tokenizer, filler, last)
      local ids = {}
      for i = 1, 100 do
        ids[i] = filler
      end
      table.move(last, 1, #last, 101, ids)
      local text, pieces = streamed(tokenizer, ids)
      assert.equal(tokenizer:decode(ids), text)
      return { unpack(pieces, 101) }
    end
    local bytes, stray = moe.hf.byte_tokenizer(), ("\239\191\189"):rep(100)
    assert.same({ "", "", stray .. "€", "b" }, pieces_after(bytes, 255, { 226, 130, 172, 98 }))
    assert.same({ "a", "b" }, pieces_after(bytes, 999, { 97, 98 }))
    local llama = moe.hf.tokenizer(FOLDER .. "llama2")
    local e = llama:token_to_id("e")
    assert.same({ stray .. "e", "e" }, pieces_after(llama, llama:token_to_id("<0xFF>"), { e, e }))
  end)

  it("leaves the special tokens out, or reads them as text, if asked", function()
    local tokenizer = moe.hf.tokenizer(FOLDER .. "llama3")
    local start, stop = tokenizer:token_to_id("<s>"), tokenizer:token_to_id("</s>")
    assert.equal("</s>", tokenizer:id_to_token(stop))
    assert.same({ start, stop }, tokenizer:encode("</s>"))
    assert.same({ stop }, tokenizer:encode("</s>", { add_special_tokens = false }))
    local spelt = tokenizer:encode("</s>", { split_special_tokens = true })
    assert.equal("</s>", tokenizer:decode(spelt, { skip_special_tokens = true }))
  end)

  it("takes a word of any length", function()
    local text = ("the"):rep(30000) .. (" "):rep(100000) .. "x"
    for _, style in ipairs { "llama3", "mistral" } do
      local tokenizer = moe.hf.tokenizer(FOLDER .. style)
      assert.equal(text, tokenizer:decode(tokenizer:encode(text), { skip_special_tokens = true }))
    end
  end)

  it("decodes each stray byte as a piece of its own", function()
    local tokenizer = edited(support.scratch_folder(finally), function(t)
      local mark_start = { type = "Replace", pattern = { Regex = "^" }, content = "|" }
      t.model.vocab["<0xFF>"], t.added_tokens = 999, {}
      t.decoder = { type = "Sequence", decoders = { { type = "ByteFallback" }, mark_start } }
    end)
    assert.equal(("|\239\191\189"):rep(2), tokenizer:decode { 999, 999 })
  end)

  it("refuses a character that needs an unknown token which the vocabulary lacks", function()
    local tokenizer = edited(support.scratch_folder(finally), function(t)
      t.model.vocab["ð"], t.model.unk_token, t.model.merges, t.added_tokens = nil, "<unk>", {}, {}
    end)
    raises("nor its unk_token '<unk>'", tokenizer.encode, tokenizer, "😀")
  end)

  it("reads merges in both spellings", function()
    local old = edited(support.scratch_folder(finally), function(t)
      for i, pair in ipairs(t.model.merges) do
        t.model.merges[i] = table.concat(pair, " ")
      end
      t.model.type = nil
    end)
    assert.same(moe.hf.tokenizer(FOLDER .. "llama3"):encode("the routers"), old:encode("the routers"))
  end)

  it("refuses other kinds by name", function()
    local folder = support.scratch_folder(finally)
    local function with(change) return edited(folder, change) end
    raises({ "tokenizer.json", "'WordPiece'" }, with, function(t) t.model.type = "WordPiece" end)
    raises("'Unigram'", with, function(t) t.model = { unk_id = 0, vocab = {} } end)
    raises("normalizer 'Precompiled'", with, function(t) t.normalizer = { type = "Precompiled" } end)
    raises(
      "pre_tokenizer 'UnicodeScripts'",
      with,
      function(t) t.pre_tokenizer.pretokenizers[1].type = "UnicodeScripts" end
    )
    raises("decoder 'CTC'", with, function(t) t.decoder.type = "CTC" end)
    raises("dropout", with, function(t) t.model.dropout = 0.1 end)
    raises("end_of_word_suffix", with, function(t) t.model.end_of_word_suffix = "</w>" end)
    raises("neither a ByteLevel", with, function(t) t.pre_tokenizer = nil end)
    raises("the pattern '('", with, function(t) t.pre_tokenizer.pretokenizers[1].pattern.Regex = "(" end)
    raises("merge 1 ", with, function(t) t.model.merges[2] = { "no", "such" } end)
    raises("has no tokenizer.json", moe.hf.tokenizer, "spec")
  end)

  it("refuses bad input", function()
    local tokenizer = moe.hf.byte_tokenizer()
    raises("byte 4 of the text is not UTF-8", tokenizer.encode, tokenizer, "caf\233")
    raises("64 MiB", tokenizer.encode, tokenizer, ("a"):rep(2 ^ 26 + 1))
    raises("each id", tokenizer.decode, tokenizer, { -1 })
    raises("one row", tokenizer.decode, tokenizer, moe.zeros({ 2, 2 }, { dtype = "int64" }))
  end)

  it("merges a long word in parts to the ids that it has whole", function()
    local folder, CHARACTERS = support.scratch_folder(finally), { "a", "b", "c", " ", "é", "x", "y" }
    local json = require "moe.formats.json"
    local function tokenizer_of(model)
      local spaces = { type = "Replace", pattern = { String = " " }, content = "▁" }
      support.write_file(folder .. "/tokenizer.json", json.encode { model = model, normalizer = spaces })
      return moe.hf.tokenizer(folder)
    end
    math.randomseed(1)
    for case = 1, 20 do
      -- x is spelt in bytes, and y is unknown.
      local tokens, vocab, merges, text = { "a", "b", "c", "▁", "é", "<0x78>", "<unk>" }, {}, {}, {}
      for i = 1, 12 do
        merges[i] = { tokens[math.random(#tokens)], tokens[math.random(#tokens)] }
        table.insert(tokens, table.concat(merges[i]))
      end
      for id, token in ipairs(tokens) do
        vocab[token] = id
      end
      for i = 1, 500 do
        text[i] = CHARACTERS[math.random(#CHARACTERS)]
      end
      local model =
        { vocab = vocab, merges = merges, byte_fallback = true, unk_token = case % 2 == 0 and "<unk>" or nil }
      local in_parts = tokenizer_of(model):encode(table.concat(text))
      vocab.unused = vocab.a -- With two tokens of one id, a word is never cut.
      assert.same(tokenizer_of(model):encode(table.concat(text)), in_parts)
    end
  end)

  it("serves the examples, which train a model and run it", function()
    local folder = support.scratch_folder(finally)
    local function run(command, ...)
      local output, status = support.shell(("./run examples/" .. command):format(...))
      assert.equal(0, status, output)
      return output
    end
    support.write_file(folder .. "/text", ("one two three\r\n"):rep(100))
    local steps = support.sanitized and 4 or 60
    local log =
      run("train_lm.lua %s/text --out %s --steps %d --batch-size 2 --length 16 --experts 4", folder, folder, steps)
    local after, before = log:match("held%-out loss ([%d.]+), from ([%d.]+)")
    assert.is_true(tonumber(after) < tonumber(before), log)
    local text = run("generate.lua %s 'one t' --max-new-tokens 12", folder)
    assert.matches(support.sanitized and "one t" or "one two three\none\n", text)
    local colored = run("generate.lua %s 'one t' --max-new-tokens 12 --color", folder)
    assert.matches("\27%[30;48;5;%d+mo\27%[0m", colored)
    assert.equal(text .. "experts of layer 1: 0 1 2 3\n", (colored:gsub("\27%[[%d;]*m", "")))
    local pruned = run("prune.lua %s %s/text --tokens 32 --out %s/pruned", folder, folder, folder)
    assert.matches("\n +4 [ %d.]+\n +3 [ %d.]+\n +2 [ %d.]+\n$", pruned)
    assert.equal(2, moe.hf.load(folder .. "/pruned").config.num_experts)

    -- The second reply goes on from the first only if the conversation is kept.
    support.write_file(folder .. "/chat_template.jinja", "{{ messages|join('', 'content') }}")
    support.write_file(folder .. "/lines", "one t\nh\n")
    local chat = run("chat.lua %s --max-new-tokens 4 --colour <%s/lines", folder, folder)
    assert.matches(support.sanitized and "> " or "> \27%[30;48;5;%d+mw\27%[0m", chat)
    local replies = support.sanitized and ".*" or "wo t\n> ree\n"
    assert.matches("^experts of layer 1: 0 1 2 3\n> " .. replies, (chat:gsub("\27%[[%d;]*m", "")))
  end)
end)
