-- The expected pieces are those of the `tokenizers` package.
local patterns = require "moe.tokenizer.patterns"
local support = require "spec.support"

local function marked(source, text)
  local bounds, pieces = patterns.regex(source)(text), {}
  for i = 1, #bounds, 2 do
    pieces[#pieces + 1] = text:sub(bounds[i], bounds[i + 1])
  end
  return table.concat(pieces, "|")
end

describe("a pattern", function()
  it("has Oniguruma's syntax and classes", function()
    for _, case in ipairs {
      { [=[[\p{Han}]+]=], "你好。世界", "你好|世界" },
      { [[\d{1,3}(?=(?:\d{3})*\b)]], "1000ि", "" },
      { [[\h+]], "fa zz", "fa" },
      { [[\d{,2}]], "123", "12|3" },
      { [[\p{Katakana}+]], "コーヒー。", "コ|ヒ" },
      { "[[:alpha:]]+", "हिंदी x", "हिंदी|x" },
      { "(?m).{1,3}", "ab\ncd", "ab\n|cd" },
      { [[\p{N}{1,3}+]], "?!12345", "12345" },
      { [[\w+|[^\w\s]+]], "e\204\129!", "e\204\129|!" },
      { "[a-z&&[^b]]+", "abcd", "a|cd" },
    } do
      assert.equal(case[3], marked(case[1], case[2]), case[1])
    end
  end)

  it("matches the empty string, except after a match and in an empty text", function()
    assert.equal("foo-Bar", patterns.replace(patterns.regex("(?=[A-Z])"), "fooBar", "-"))
    assert.equal("-é-b-", patterns.replace(patterns.regex("a*"), "éaab", "-"))
    assert.equal("", patterns.replace(patterns.regex("a*"), "", "-"))
  end)

  it(
    "takes a long run of one kind of character",
    function() assert.same({ 1, 2 ^ 21 }, patterns.regex([[\p{L}+|\s+]])(("a"):rep(2 ^ 21))) end
  )

  it("is refused with the cause, as is a text that is not UTF-8", function()
    support.raises({ "'(a'", "unmatched parenthesis" }, patterns.regex, "(a")
    support.raises("invalid character property name {Nope}", patterns.regex, [[\p{Nope}]])
    support.raises("fails on this text", patterns.regex("."), "a\240")
  end)
end)
