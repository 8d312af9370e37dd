-- The manual: its code runs, its links lead somewhere, and it agrees with help() and the annotations.
local files = require "moe.formats.files"
local help = require "moe.cli.help"
local lfs = require "lfs"
local support = require "spec.support"
local topics = require "moe.cli.help.topics"

topics.set_library(require "moe")

local quote, ROOT = support.quote, lfs.currentdir()

local PAGES = { "README.md" }
for _, name in ipairs(files.list("docs")) do
  PAGES[#PAGES + 1] = name:find("%.md$") and "docs/" .. name or nil
end

local function anchors_of(path)
  local anchors = {}
  for heading in ("\n" .. files.read(path)):gmatch("\n#+ ([^\n]*)") do
    anchors[heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")] = true
  end
  return anchors
end

for _, page in ipairs(PAGES) do
  describe(page, function()
    it("has code that runs", function()
      local script = [[cd %s && root=%s && ln -s "$root"/run "$root"/examples "$root"/bench . &&
        LUA_PATH="$root/?/init.lua;$LUA_PATH" \
        luajit "$root/spec/integration/run_page.lua" "$root"/%s "$root" </dev/null]]
      local output, status = support.shell(script:format(quote(support.scratch_folder(finally)), quote(ROOT), page))
      assert(status == 0, output)
    end)

    it("has links that lead somewhere", function()
      for file, anchor in files.read(page):gsub("```.-```", ""):gsub("`.-`", ""):gmatch("%]%(([^):#]*)#?([^):]*)%)") do
        local path = file == "" and page or page:gsub("[^/]*$", "", 1) .. file
        assert(lfs.attributes(path) and (anchor == "" or anchors_of(path)[anchor]), ("%s#%s"):format(file, anchor))
      end
    end)
  end)
end

describe("the reference", function()
  it("is up to date", function()
    local made = support.shell("luajit tools/reference.lua")
    assert(made == files.read("docs/reference.md"), "run: ./run tools/reference.lua >docs/reference.md")
  end)

  it("has an example of every public function", function()
    local lacking = {}
    for name, topic in pairs(topics.all()) do
      lacking[#lacking + 1] = topic.params and name == topic.name and not help.example(topic) and name or nil
    end
    table.sort(lacking)
    assert(#lacking == 0, "no lua block in docs/ uses " .. table.concat(lacking, ", "))
  end)
end)
