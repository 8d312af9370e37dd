local support = require "spec.support"

describe("a command whose output cannot be written", function()
  local function run(arguments, redirection) return support.shell(("(./run %s %s)"):format(arguments, redirection)) end

  it("fails and says so, however it ends and however much it prints", function()
    local script = support.scratch_folder(finally) .. "/script.lua"
    for _, body in ipairs { "print(1)", "print(1) os.exit(0)", "print(1) io.flush()", "print(('a'):rep(1e5))" } do
      support.write_file(script, 'require "moe" ' .. body)
      local output, status = run(script, ">/dev/full")
      assert.matches("cannot write the standard output", output)
      assert.equal(1, status)
      output, status = run(script, ">/dev/null")
      assert.same({ "", 0 }, { output, status })
    end
  end)

  local with_mpi = io.open("BUNDLE") and pending or it
  with_mpi("may have several ranks", function()
    local folder = support.scratch_folder(finally)
    support.write_file(folder .. "/script.lua", 'require "moe" print(1)')
    local command = ("-n 2 %s/script.lua"):format(folder)
    assert.equal(0, select(2, run(command, ">" .. folder .. "/output")))
    assert.equal("1\n1\n", (support.read_file(folder .. "/output"):gsub("\r", "")))
    local output, status = run(command, ">/dev/full")
    assert.matches("write error", output)
    assert.equal(1, status)
  end)

  it("may be one of luamoe's own", function()
    for _, arguments in ipairs { "--version", "--help", "doctor", "examples/predict.lua --help" } do
      assert.equal(1, select(2, run(arguments, ">/dev/full")), arguments)
    end
  end)
end)
