-- One table of cases drives the tests of every back end.
local cases = require "spec.support.cases"
local support = require "spec.support"

local FAMILIES = {
  "elementwise",
  "shapes",
  "reductions",
  "indexing",
  "bags",
  "layers",
  "composed",
  "attention",
  "recurrent",
  "routing",
  "optimizers",
}

for _, family in ipairs(FAMILIES) do
  describe(family, function()
    for _, case in ipairs(require("spec.ops." .. family)) do
      for _, device in ipairs(support.devices) do
        it(
          ("%s matches the reference #%s"):format(case[1], device),
          function() cases.check_against_reference(case, device) end
        )
        if case.smooth ~= false then
          it(
            ("%s matches finite differences #%s"):format(case[1], device),
            function() cases.check_finite_differences(case, device) end
          )
        end
      end
    end
  end)
end
