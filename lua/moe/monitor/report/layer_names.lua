local text = require "moe.util.text"

---Names for the page and the files, all different: layers that share a name get "#1", "#2" and so on after it.
---@param names string[]
---@return string[]
return function(names)
  local unique, uses, numbers = {}, {}, {}
  for i, name in ipairs(names) do
    unique[i] = text.printable(name)
    uses[unique[i]] = (uses[unique[i]] or 0) + 1
  end
  for i, name in ipairs(unique) do
    while uses[name] > 1 and uses[unique[i]] do
      numbers[name] = (numbers[name] or 0) + 1
      unique[i] = ("%s#%d"):format(name, numbers[name])
    end
  end
  return unique
end
