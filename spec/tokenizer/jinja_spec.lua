-- The language of chat templates. spec/integration/chat_templates.lua compares real ones with transformers.
local check = require "moe.util.check"
local examples = require "spec.tokenizer.template_examples"
local moe = require "moe"
local support = require "spec.support"

-- A bundle's host need not have the libraries.
local with_unicode = (pcall(require, "moe.unicode") or not io.open("BUNDLE")) and describe or pending

with_unicode("a chat template", function()
  local function render(source, content)
    local messages = { { role = "user", content = content or "" } }
    return moe.hf.byte_tokenizer():apply_chat_template(messages, { chat_template = source, tokenize = false })
  end

  local function refuses(causes)
    for _, source in ipairs(check.sorted_keys(causes)) do
      support.raises({ "apply_chat_template: the chat template", causes[source] }, render, source)
    end
  end

  it("renders as in Jinja", function()
    for _, example in ipairs(examples) do
      assert.equal(example[2], render(example[1]), example[1])
    end
  end)

  it("knows the date", function()
    local before, text = os.date("%b %Y"), render("{{ strftime_now('%b %Y') }}")
    assert.is_true(text == before or text == os.date("%b %Y"), text)
  end)

  it(
    "names the line and the cause of an error",
    function()
      refuses {
        ["\n\n{{ a.b }}"] = "line 3: 'a' is undefined",
        ["\n{% if 1 %}"] = "line 2: expected endif, not the end",
        ["{{ 'a' + 1 }}"] = "type string cannot take + with type integer",
        ["{{ raise_exception('no \27[2J') }}"] = "line 1: no  [2J",
        ["{{ 'a }}"] = "a string is not closed",
        ["{{ 1 / 0 }}"] = "division by zero",
        ["{{ 1|wordwrap }}"] = "the filter 'wordwrap' is not supported",
        ["{{ 'é'|upper }}"] = "outside ASCII",
        ["{% break %}"] = "need a loop",
        ["{{ '\255' }}"] = "not UTF-8",
      }
    end
  )

  it("reaches nothing of Lua's, and changes no message", function()
    assert.equal("", render("{{ _G }}{{ os }}{{ require }}{{ ''.rep }}{{ range.call }}{{ messages.kind }}{{ {}.map }}"))
    refuses {
      ["{% include 'a' %}"] = "the tag 'include'",
      ["{{ messages.append(1) }}"] = "'append' is undefined",
      ["{% set m = messages[0] %}{% set m.role = 1 %}"] = "type namespace",
      ["{{ range }}"] = "cannot be printed",
    }
  end)

  it("never runs a message's text", function()
    local text = "{{ raise_exception('run') }}{% if %} %s {}"
    assert.equal(text, render("{{ messages[0].content }}", text))
  end)

  it("is stopped at its limits", function()
    local doubling = "{%% set n = namespace(a=%s) %%}{%% for i in range(99) %%}{%% set n.a = %s %%}{%% endfor %%}%s"
    refuses {
      ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"] = "steps",
      ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"] = "levels",
      ["{{ " .. ("("):rep(9999) .. " }}"] = "levels",
      ["{{ 1" .. ("+1"):rep(9999) .. " }}"] = "levels",
      ["{{ 'a' * 10 ** 12 }}"] = "16 MiB",
      ["{{ [1] * 10 ** 12 }}"] = "steps",
      ["{{ ('a' * 9999).replace('a', 'b' * 9999) }}"] = "16 MiB",
      ["{{ 'a' * 999999 + 'b' in 'a' * 9999999 }}"] = "steps",
      ["{{ range(10 ** 9) }}"] = "a range is longer",
      ["{{ 9 ** 99 }}"] = "2^53",
      [doubling:format("'a'", "n.a ~ n.a", "")] = "16 MiB",
      [doubling:format("'a' * 999", "[n.a, n.a]", "{{ n.a|tojson }}")] = "limit",
      [(" "):rep(2 ^ 20 + 1)] = "1 MiB",
    }
    assert.equal("1", render("{{ 1 }}"))
  end)

  it("renders or is refused, whatever is spliced into it", function()
    local state, rendered = 1, 0
    local function draw(count)
      state = state * 48271 % 2147483647
      return state % count + 1
    end
    for _ = 1, 2000 do
      local source, other = examples[draw(#examples)][1], examples[draw(#examples)][1]
      local at, from = draw(#source), draw(#other)
      source = source:sub(1, at) .. other:sub(from, from + draw(8) - 2) .. source:sub(at + draw(4))
      local ok, result = pcall(render, source)
      assert.is_truthy(ok or result:find("apply_chat_template: ", 1, true), source .. "\n" .. result)
      rendered = rendered + (ok and 1 or 0)
    end
    assert.is_true(rendered > 200)
  end)
end)
