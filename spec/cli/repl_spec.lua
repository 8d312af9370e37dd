local Terminal = require "spec.support.terminal"
local lfs = require "lfs"
local support = require "spec.support"

local quote, write_file = support.quote, support.write_file

local COMMAND = "luajit " .. quote(lfs.currentdir() .. "/lua/moe/command.lua")
local UP, CTRL_C, CTRL_D, CTRL_U = "\27[A", "\3", "\4", "\21"

describe("the REPL", function()
  local folder, terminal

  before_each(function() folder = support.shell("mktemp -d"):match("[^\n]+") end)

  after_each(function()
    if terminal then terminal:close() end
    support.shell("rm -rf " .. quote(folder))
  end)

  local function in_folder(command)
    return ("cd %s && export MOE_HISTORY=history && exec %s"):format(quote(folder), command)
  end

  describe("on a terminal", function()
    local function open(command)
      terminal = Terminal(in_folder(command or COMMAND))
      return terminal:expect("> ")
    end

    -- Types a line, and returns what is printed between its echo and the next prompt.
    local function enter(keys)
      terminal:type(keys .. "\r")
      terminal:expect("\n")
      terminal.unread = "\n" .. terminal.unread
      return terminal:expect("\n> "):sub(2)
    end

    local function leave()
      terminal:type(CTRL_D)
      return terminal:wait()
    end

    it("completes variables, fields and the methods of userdata", function()
      open()
      enter("local logits = moe.tens\t { 1, 5, 2 }")
      assert.equal("1", enter("logi\t:argma\t():ite\t()"))
      enter("layer = moe.nn.MoE { d_model = 3, d_ff = 2, num_experts = 4 }; y, plan = layer(logits)")
      assert.equal("4", enter("plan.num_e\t"))
      assert.equal("{ 4, 2, 3 }", enter("layer.expe\t.w_u\t:sha\t()"))
      terminal:type("logits:log\t")
      assert.matches("\nlog +log_softmax +logical_not", terminal:expect("logsumexp"))
      terminal:expect("> logits:log")
      assert.equal("7", enter(CTRL_U .. "7"))
      assert.equal(0, leave())
    end)

    it("works without libedit, which like the images' libraries is loaded only when needed", function()
      local script = [[require "moe" for line in io.lines("/proc/self/maps") do print(line:match("[^/]*$")) end]]
      local libraries = support.shell("luajit -e " .. quote(script))
      assert.matches("libmoe.so", libraries)
      assert.is_nil(libraries:find("libedit") or libraries:find("libpng") or libraries:find("libjpeg"))
      assert.matches(
        "no line editing",
        open([[luajit -e 'package.preload["moe.editline"] = error' ]] .. COMMAND:sub(8))
      )
      assert.equal("3", enter("1 + 2"))
    end)

    it("keeps history, also for the next session", function()
      open()
      enter("n = 0")
      enter("n = n + 1")
      enter(UP)
      assert.equal("café 2", enter("'café ' .. n"))
      leave()
      open()
      enter("n = 9")
      assert.equal("café 9", enter(UP .. UP))
    end)

    it("continues a function over several lines, and shows its error without our frames", function()
      open()
      for _, line in ipairs { "local function square(x)", "\tlocal y = moe.no_grad(moe.matmul, x, x)", "\treturn y" } do
        terminal:type(line .. "\r")
        terminal:expect("\n>> ")
      end
      enter("end")
      assert.equal("8", enter("square(moe.ones { 2, 2 }):sum():item()"))
      local want = "error: stdin:2: matmul: cannot multiply shapes [2, 3] and [2, 3]\n  in square at stdin:2"
      assert.equal(want, enter("y = square(moe.ones { 2, 3 })"))
      assert.equal(0, leave())
    end)

    it("stops a loop on Ctrl-C, and keeps what was defined", function()
      open()
      enter("local kept = moe.ones { 3 }")
      for _, body in ipairs { "", "moe.no_grad(moe.add_, kept, 0)", "pcall(function() while true do end end)" } do
        terminal:type(("local n = 41; n = n + 1; print('run' .. 'ning'); while true do %s end\r"):format(body))
        terminal:expect("running\n")
        terminal:type(CTRL_C)
        terminal:expect("interrupted")
        terminal:expect("\n> ")
        assert.equal("42\t3\ttrue", enter("n, kept:sum():item(), moe.is_grad_enabled()"))
      end
    end)

    it("leaves a script's variables in view after -i, even if Ctrl-C stopped it", function()
      write_file(
        folder .. "/train.lua",
        "local rate = ...\nlocal function main()\nlocal model = 'm'\nprint('ready')\nwhile true do end\nend\nmain()"
      )
      terminal = Terminal(in_folder(COMMAND .. " -i train.lua 0.5"))
      terminal:expect("ready\n")
      terminal:type(CTRL_C)
      assert.matches("interrupted\n.*at train.lua:7", terminal:expect("> "))
      assert.equal("0.5\tm", enter("rate, model"))
    end)
  end)

  describe("with piped input", function()
    local function piped(lines, command)
      write_file(folder .. "/input", table.concat(lines, "\n"))
      return support.shell(in_folder((command or COMMAND) .. " <input"))
    end

    local function prints(want, lines, command)
      local output, status = piped(lines, command)
      assert.equal(table.concat(want, "\n") .. "\n", output)
      assert.equal(0, status)
    end

    it("prints results and nothing else", function()
      prints(
        { "3", "6", "a\tnil\t{ 2, 3 }", '{ 1, a = { b = "x\\n" } }', "[1.0000, 1.0000] (float32 [2] on cpu)", "5" },
        {
          "1 +",
          "2",
          "",
          "_ * 2",
          "-- a comment",
          "7;",
          "'a', nil, moe.ones({ 2, 3 }):shape()",
          "{ 1, a = { b = 'x\\n' } }\r",
          "moe.ones { 2 }",
          "=5",
        }
      )
      assert.is_nil(lfs.attributes(folder .. "/history"))
    end)

    it(
      "treats locals as a file does",
      function()
        prints({ "2", "10\t2", "nil\tnil\tnil", "3" }, {
          "local n, text = 0, 'local ghost' local function bump() n = n + 1 end local function get() return n end",
          "bump() bump()",
          "n",
          "local n = 10",
          "bump(); n = n + 0",
          "n, get() - 1",
          "do local inner = 1 end",
          "inner, ghost, _G.n",
          "get()",
        })
      end
    )

    it("goes on after an error, and then fails", function()
      local output, status =
        piped { "x = = 1", "moe.nn.Linear(2, 2, { bais = true })", "error({})", "1", "function f()" }
      local want = "^error: unexpected symbol near '='\nerror: Linear: unknown option 'bais'; did you mean 'bias'%?\n"
      assert.matches(want .. "error: table: [%w]+\n1\nerror: 'end' expected near '<eof>'\n$", output)
      assert.equal(1, status)
    end)

    it("keeps a failed statement's locals, but lets no loop variable hide another", function()
      local output =
        piped { "x = 1", "local y = 2", "local y = 3 for x = 7, 8 do local z = x error('no', 0) end", "x, y, z" }
      assert.equal("error: no\n1\t3\t7\n", output)
    end)

    it("survives endless recursion, and abridges large and circular tables", function()
      local output = piped {
        "local function f() return 1 + f() end",
        "f()",
        "t = {} for i = 1, 1000 do t[i] = i end",
        "t",
        "c = {} c.c = c",
        "c",
      }
      assert.matches(
        "^error: [^\n]*stack overflow\n[^\n]*\n?[^\n]*\n?{ 1, 2, [%d, ]* 40, ... 960 more }\n{ c = { ... } }\n$",
        output
      )
    end)

    it("follows a script with -i", function()
      write_file(
        folder .. "/script.lua",
        "#!/usr/bin/env moe\nlocal count = #arg\nfunction more() count = count + 1 end"
      )
      prints({ "3" }, { "more()", "count" }, COMMAND .. " -i script.lua a b")
    end)

    it("stays after a script's os.exit", function()
      write_file(folder .. "/script.lua", "local kept = 5\nos.exit(0)")
      prints({ "5" }, { "kept" }, COMMAND .. " -i script.lua")
    end)

    it("opens in the middle of a script, whose variables it can change", function()
      write_file(
        folder .. "/script.lua",
        [[
        local unmentioned, shared = "top", 1
        local function bump() shared = shared + 1 end
        local function train(rate)
          for step = 7, 7 do require("moe").repl.start() end
          print("after", rate, shared, jit.status() and true)
        end
        train(0.1)
        print(unmentioned)]]
      )
      prints(
        { "top\t1\t0.1\t7", "2", "after\t0.5\t20\ttrue", "changed" },
        { "unmentioned, shared, rate, step", "bump()", "shared", "rate, shared, unmentioned = 0.5, 20, 'changed'" },
        "luajit script.lua"
      )
    end)

    it("explains a value or a name after a question mark", function()
      local output = piped { "x = moe.ones { 2 }", "?x:topk", "?AdamW" }
      assert.matches("^Tensor:topk%(k: integer.*\nmoe.optim.AdamW%(parameters", output)
    end)
  end)
end)
