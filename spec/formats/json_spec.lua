local core = require "moe.core"
local json = require "moe.formats.json"
local support = require "spec.support"

describe("JSON", function()
  it("may have comments and a comma before a closing bracket", function()
    local text = '// [[[\n{ "a": [1, -2.5e1,], /* " */ "b\\u00e9": "\\ud83d\\ude00\\"", }'
    assert.same({ a = { 1, -25 }, ["bé"] = '😀"' }, json.decode(text))
  end)

  it("is otherwise refused with the place and the cause", function()
    for text, cause in pairs {
      ['{"a" 1}'] = "a colon is expected at column 6",
      ['{\n "a": 1\n "b": 2\n}'] = "a comma is expected at line 3, column 2",
      ["{'a': 1}"] = "a string needs double quotes",
      ["{1: 2}"] = "a name in double quotes is expected",
      ['["a": 1]'] = "a comma is expected",
      ['{"a": 0,5}'] = "a name in double quotes is expected",
      ['{"a": }'] = "a value is expected",
      ['{"a": "b"}\0'] = "it holds a zero byte at column 11",
      ['["\\u0000", /* c */ 1 2]'] = "a comma is expected at column 22",
      ['"C:\\data"'] = "a backslash stands for no character",
      ['"\\ud800"'] = "half of a surrogate pair",
      ['"caf\233"'] = "a string is not UTF-8",
      ['"open'] = "it ends too early",
      ['{"eps": 1e-}'] = "a number ends too early at column 12",
      ["[2.5E, 1]"] = "a number ends too early",
      ["[1"] = "it ends too early",
      ["[1] 2"] = "there is more after the end",
      [" "] = "it is empty",
    } do
      local value, problem = json.decode(text)
      assert.is_nil(value, text)
      assert.matches(cause, problem, 1, true)
    end
  end)

  it("has NaN and the infinities as Python spells them", function()
    local text = "[Infinity,-Infinity,NaN]"
    local values = json.decode(text)
    assert.same({ math.huge, -math.huge, true }, { values[1], values[2], values[3] ~= values[3] })
    assert.equal(text, json.encode(values))
    assert.matches("no NaN or Infinity", select(2, core.check_json(text)))
    assert.is_true(core.check_json("[1e999]"))
  end)

  it("keeps what json-c alone would lose", function()
    local text = [[{"\u0000":1,"\u0000a":"\u0000","\\u0000":"'//","\ud836\udc00":1000000000000000019884624838656}]]
    local want = { ["\0"] = 1, ["\0a"] = "\0", ["\\u0000"] = "'//", ["\240\157\160\128"] = 1e30 }
    assert.same(want, json.decode(text))
    assert.same(want, json.decode(json.encode(want)))
  end)

  it("gives null the value that the caller asks for", function()
    assert.same({ { [2] = 1 }, { false, 1 } }, { json.decode("[null,1]"), (json.decode("[null,1]", false)) })
    assert.equal('{"a":null}', json.encode((json.decode('{"a":null}', json.null))))
  end)

  it("is written with sorted keys, integers where numbers are whole, and no more digits than needed", function()
    local value = { b = { 1, 0.1, 2 ^ 53, 1e-5, 1e30, json.real(2) }, a = {}, c = json.object {}, [7] = "a/\n" }
    assert.equal('{"7":"a/\\n","a":[],"b":[1,0.1,9007199254740992,1e-05,1e+30,2.0],"c":{}}', json.encode(value))
    assert.equal('{"b":2,"a":1}', json.encode(json.object({ a = 1, b = 2 }, { "b" })))
    math.randomseed(1)
    for _ = 1, 1000 do
      local number = (math.random() - 0.5) * 10 ^ math.random(-300, 300)
      assert.equal(number, json.decode(json.encode(number)))
    end
  end)

  it("is written in the form of a template", function()
    local text = '{"z":1.0,"y":{"b":[2.0,3],"a":{}},"long":1000000000000000019884624838656,"x":1e-05,"n":null,"k":4}'
    local value = json.decode(text, json.null)
    assert.equal(text, json.encode(value, false, text))
    value.z, value.y, value.long, value.k, value.a = 5, nil, 6, json.real(4), 7
    assert.equal('{"z":5.0,"long":6,"x":1e-05,"n":null,"k":4,"a":7}', json.encode(value, false, text))
  end)

  it("cannot hold a function or a cycle", function()
    local cycle = {}
    cycle.self = cycle
    support.raises("holds itself", json.encode, cycle)
    support.raises("a function cannot be written", json.encode, { print })
    support.raises("a boolean cannot be a key", json.encode, { [true] = 1 })
  end)
end)
