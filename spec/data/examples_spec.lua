-- Examples for fine-tuning: reading their records, and packing them.
local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local support = require "spec.support"

local raises = support.raises

local TEMPLATE = [[{% for t in tools or [] %}{{ t|tojson }}{% endfor %}{% for m in messages %}<{{ m.role[0] }}>]]
  .. [[{{ m.content }};{% endfor %}{% if add_generation_prompt %}<a>{% endif %}]]

local function read(lines, options, template)
  local tokenizer, path = moe.hf.byte_tokenizer(), os.tmpname()
  tokenizer.chat_template, tokenizer.eos_token_id = template ~= false and (template or TEMPLATE) or nil, ("$"):byte()
  support.write_file(path, table.concat(lines, "\n"))
  local ok, result = pcall(moe.data.read_examples, path, tokenizer, options)
  os.remove(path)
  return ok and result or error(result, 0)
end

-- Each example's text, with what is learnt in square brackets.
local function shown(examples)
  local ids, labels, documents = examples:pack()
  local texts = {}
  for r, row in ipairs(documents:totable()) do
    for document = 1, math.max(unpack(row)) do
      local chosen, text = documents[r]:eq(document), ""
      local wanted = labels[r][chosen]:totable()
      for i, id in ipairs(ids[r][chosen]:totable()) do
        assert(wanted[i] == id or wanted[i] == -100)
        text = text .. (wanted[i] == id and "[%s]" or "%s"):format(string.char(id))
      end
      texts[#texts + 1] = text:gsub("%]%[", "")
    end
  end
  table.sort(texts)
  return texts
end

local function chat(...)
  local messages = {}
  for i, content in ipairs { ... } do
    messages[i] = ('{"role": "%s", "content": "%s"}'):format(i % 2 == 1 and "user" or "assistant", content)
  end
  return "[" .. table.concat(messages, ", ") .. "]"
end

local function record(...) return ('{"messages": %s}'):format(chat(...)) end

local function lines_of(places) return (table.concat(places, " "):gsub("%S+:", "")) end

describe("read_examples", function()
  it("learns the answers alone, in each kind of record", function()
    local examples = read {
      record("1", "2", "3", "4"),
      '{"prompt": "5", "completion": "6", "id": 1}',
      ('{"prompt": %s, "completion": [{"role": "assistant", "content": "0"}]}'):format(chat("7", "8", "9")),
      '{"text": "abc", "messages": null}',
    }
    assert.same({ "<u>1;<a>[2;]<u>3;<a>[4;]", "<u>5;<a>[6;]", "<u>7;<a>8;<u>9;<a>[0;]", "a[bc$]" }, shown(examples))
    assert.same({ 4, 54, 11 }, { examples.count, examples.num_tokens, examples.num_answer_tokens })
  end)

  it("joins a prompt and a completion as they are, if asked to or without a template", function()
    local lines = { '{"prompt": "2+2=", "completion": "4"}' }
    assert.same({ "2+2=[4$]" }, shown(read(lines, { raw_prompts = true })))
    assert.same({ "2+2=[4$]" }, shown(read(lines, nil, false)))
    raises({ ":1: ", "no chat template" }, read, { record("1", "2") }, nil, false)
  end)

  it("gives the template the tools in their order, and its variables", function()
    local line = ('{"tools": [{"z": 1.0, "a": null}], "messages": %s, "chat_template_kwargs": {"x": "!"}}'):format(
      chat("1", "2")
    )
    assert.same({ '!{"z": 1.0, "a": null}<u>1;<a>[2;]' }, shown(read({ line }, nil, "{{ x }}" .. TEMPLATE)))
    local array = { "[", '{"text": "z"},', line, "]" }
    assert.same({ '!{"z": 1.0, "a": null}<u>1;<a>[2;]', "z[$]" }, shown(read(array, nil, "{{ x }}" .. TEMPLATE)))
  end)

  it("takes each answer apart if the template rewrites earlier turns, or one has no weight", function()
    local rewriting = TEMPLATE:gsub("{{ m.content }}", "{{ '?' if loop.last and m.role == 'assistant' }}%0")
    local want = { "<u>1;<a>2;<u>3;<a>[?4;]", "<u>1;<a>[?2;]" }
    assert.same(want, shown(read({ record("1", "2", "3", "4") }, nil, rewriting)))
    local weighted = record("1", "2", "3", "4"):gsub('"2"', '"2", "weight": 0')
    assert.same({ "<u>1;<a>2;<u>3;<a>[4;]" }, shown(read { weighted }))
  end)

  it("counts what is too long or has no answer left, with its line", function()
    local lines = { record("1", "2345"), record("12345678", "9"), "", record("1"), record("1", " "), record("1", "2") }
    lines[7], lines[8] = '{"text": "abcdefghijklm"}', '{"text": ""}'
    local examples = read(lines, { max_length = 10 })
    assert.same({ "<u>1;<a>[23]", "<u>1;<a>[2;]", "a[bcdefghij]", "j[klm$]" }, shown(examples))
    assert.same({ "1 2 7", "2 4 5 8" }, { lines_of(examples.too_long), lines_of(examples.no_answer) })
    examples = read(lines, { max_length = 10, too_long = "skip" })
    assert.same({ 1, "1 2 7", "4 5 8" }, { examples.count, lines_of(examples.too_long), lines_of(examples.no_answer) })
    raises("1 are longer than 4 tokens", read, { lines[1] }, { max_length = 4 })
  end)

  it("names the line of a malformed record, and the cause", function()
    for line, cause in pairs {
      ['{"text": "a"'] = "not JSON",
      ["7"] = "must be a JSON object",
      ['{"question": "a", "answer": "b"}'] = "'answer, question'",
      ['{"text": 1}'] = "text must be a text",
      ['{"prompt": "a"}'] = "completion must be",
      ['{"prompt": null, "completion": "a"}'] = "not null",
      ['{"messages": "a"}'] = "list of at least one message",
      ['{"messages": [{"from": "human"}]}'] = "message 1 has no role",
      ['{"messages": [{"role": "user"}]}'] = "content of message 1",
      ['{"messages": [{"role": "user", "content": "", "weight": 0.5}]}'] = "weight",
    } do
      raises({ ":3: ", cause }, read, { '{"text": "a"}', "", line })
    end
    raises({ ":1: ", "no users" }, read, { record("1", "2") }, nil, "{{ raise_exception('no users') }}")
  end)
end)

describe("Examples", function()
  local function texts(lengths)
    local lines = {}
    for i, length in ipairs(lengths) do
      lines[i] = ('{"text": "%s"}'):format(string.char(96 + i):rep(length - 1))
    end
    return lines
  end

  it("are held out by whole records", function()
    local rest, held = read(texts { 3, 3, 3, 7 }, { max_length = 4 }):split(0.1)
    assert.same({ { "a[a$]", "b[b$]", "c[c$]" }, { "d[dd$]", "d[ddd]" } }, { shown(rest), shown(held) })
    assert.equal(2, select(2, read(texts { 3, 3, 3, 3, 3, 3 }):split(0.5, 2)).count)
    raises("at least 2 records", held.split, held, 0.5)
  end)

  it("are packed tightly, and each gets the loss that it has alone", function()
    local ids, labels, documents = read(texts { 3, 7, 5, 4, 6, 2 }, { max_length = 10 }):pack()
    assert.same({ 3, 10 }, ids:shape())
    local model, total = moe.hf.load(checkpoints.folder("mixtral")), 0
    ids, labels = ids % 23, moe.where(labels:lt(0), labels, labels % 23)
    for r = 1, #ids do
      for document = 1, documents[r]:max():item() do
        local alone = ids[r][documents[r]:eq(document)]:unsqueeze(1)
        total = total + model(alone, { labels = alone }) * (alone:numel() - 1)
      end
    end
    local loss = model(ids, { labels = labels, document_ids = documents, attention_mask = documents:gt(0) })
    support.close(loss, total / labels:ge(0):sum())
  end)
end)
