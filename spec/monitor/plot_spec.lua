local moe = require "moe"
local support = require "spec.support"

local plot, raises = moe.plot, support.raises

local function shows(lines, text) assert.equal(table.concat(lines, "\n"), text) end

describe("a line plot", function()
  support.on_each_device(it)(
    "joins its points",
    function()
      shows(
        { "loss", "7 ┤⠑⢄", "0 ┤  ⠑⢄", "  └────", "   1  8" },
        plot.line(moe.arange(8):flip(1), { width = 7, height = 2, title = "loss" })
      )
    end
  )

  it(
    "breaks where a value is not finite, and says so",
    function()
      shows(
        { "1 ┤⠉  ⣀", "  └────", "   0 70", "not finite: 1 of 5 values" },
        plot.line({ 1, 1, 0 / 0, 0, 0 }, { x = { 0, 10, 30, 60, 70 }, width = 7, height = 1 })
      )
    end
  )

  it("names and colours several series", function()
    local text = plot.line({ train = { 3, 2 }, test = moe.tensor { 4, 2.5 } }, { color = true })
    assert.matches("\27%[34m── test, last 2.5\27%[0m\n *\27%[33m── train, last 2\27", text)
    raises("'b' has 1 values, but 'a' 2", plot.line, { a = { 1, 2 }, b = { 1 } })
  end)
end)

describe("a histogram", function()
  it("counts ids one by one, and other values by range", function()
    shows({ "-1 │██ 1", " 0 │ 0", " 1 │████ 2" }, plot.histogram({ 1, -1, 1 }, { width = 10 }))
    shows(
      { "0 to 0.5 │███ 3", "0.5 to 1 │██ 2" },
      plot.histogram({ 0, 0.1, 0.4, 0.5, 1 }, { bins = 2, width = 15 })
    )
  end)
end)

describe("a heat map", function()
  it(
    "shades its cells",
    function()
      shows({
        "    0  1  2",
        "cat ···░░░▒▒▒",
        "  é ▓▓▓███???",
        "    0 ·░▒▓█ 4",
        "not finite: 1 of 6 values",
      }, plot.heatmap({ { 0, 1, 2 }, { 3, 4, math.huge } }, { rows = { "cat", "é" }, color = false }))
    end
  )

  it("averages a large matrix down to fit", function()
    local text = plot.heatmap(moe.arange(1000):expand(100, 1000), { width = 13, height = 2, color = false })
    assert.matches(
      "\n 0 ··░░▒▒▓▓██\n50 ··░░▒▒▓▓██\n   49.5 ·░▒▓█ 949.5, in means of 50 x 100",
      text,
      1,
      true
    )
  end)
end)

describe("every plot", function()
  it("takes one value or equal ones, and refuses none", function()
    for _, draw in pairs(plot) do
      assert.matches("2.5", draw { 2.5 }, 1, true)
      assert.matches("2.5", draw(moe.full({ 3 }, 2.5, { requires_grad = true })), 1, true)
      raises("there are no values", draw, {})
      raises("none of the values is finite", draw, { 0 / 0 })
      raises("must be a tensor or a list", draw, "loss")
    end
  end)
end)
