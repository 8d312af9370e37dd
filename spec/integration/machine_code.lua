-- Reads what nvcc has made of the CUDA back end's sources, with NVIDIA's cuobjdump.
local support = require "spec.support"

local machine_code = {}

local TOOLS = { "nvidia-cuda-cuobjdump==13.2.86", "nvidia-cuda-nvdisasm==13.2.86" }

function machine_code.succeeds(format, ...)
  local output, status = support.shell(format:format(...))
  assert(status == 0, output)
  return output
end
local succeeds = machine_code.succeeds

-- The last line that one of the functions of ./run prints.
function machine_code.ask_run(command)
  return succeeds("root=$PWD bash -c %s", support.quote("source tools/lib/all.sh && " .. command)):match("([^\n]*)\n$")
end

succeeds("./run --device cuda /dev/null")

local tools_path = {}
for i, package in ipairs(TOOLS) do
  tools_path[i] = machine_code.ask_run("package_folder install_from_pypi " .. package) .. "/nvidia/cu13/bin"
end

function machine_code.dump(options, path)
  return succeeds("PATH=%s cuobjdump %s %s", support.quote(table.concat(tools_path, ":")), options, support.quote(path))
end

machine_code.tree = (os.getenv("MOE_BUILD_ROOT") or "build") .. "/cuda"

-- The object file of a source such as "experts/forward".
function machine_code.object(source)
  local pattern = ("*/%s.cu.o"):format(source)
  local found = succeeds("find %s -path %s", support.quote(machine_code.tree), support.quote(pattern))
  return assert(found:match("[^\n]+"), "nothing was built from " .. source)
end

-- A source's kernels whose mangled names contain `part`, for an architecture such as "sm_90a". Each has a `name`, and
-- lists its instructions as { address, opcode, text }.
function machine_code.kernels(source, architecture, part)
  local kernels, current = {}, nil
  for line in machine_code.dump("-sass -arch " .. architecture, machine_code.object(source)):gmatch("[^\n]+") do
    local name = line:match("Function : (%S+)")
    local address, text = line:match("^%s*/%*(%x+)%*/%s+(.-)%s*;")
    if name then
      current = { name = name }
      kernels[#kernels + 1] = name:find(part or "", 1, true) and current or nil
    elseif address then
      local opcode = text:gsub("^@%S+ ", ""):match("%S+")
      current[#current + 1] = { address = tonumber(address, 16), opcode = opcode, text = text }
    end
  end
  assert(#kernels > 0, ("%s has no kernel %s for %s"):format(source, part or "", architecture))
  return kernels
end

-- How many of the instructions have an opcode that matches one of the patterns.
function machine_code.count(instructions, ...)
  local count = 0
  for _, instruction in ipairs(instructions) do
    for _, pattern in ipairs { ... } do
      if instruction.opcode:find(pattern) then
        count = count + 1
        break
      end
    end
  end
  return count
end

-- A kernel's innermost loops among those that have an opcode matching `pattern`, each as a list of instructions.
function machine_code.main_loops(kernel, pattern)
  local index_of, loops, last_end = {}, {}, 0
  for i, instruction in ipairs(kernel) do
    index_of[instruction.address] = i
    local target = instruction.opcode:find("^BRA") and instruction.text:match("0x(%x+)$")
    local first = target and index_of[tonumber(target, 16)]
    if first and first > last_end then
      local body = { unpack(kernel, first, i) }
      if machine_code.count(body, pattern) > 0 then
        loops[#loops + 1], last_end = body, i
      end
    end
  end
  return loops
end

-- A GPU divides integers by multiplying with a reciprocal and keeping the high half, or in 64 bits by a subroutine.
-- On sm_80 a long loop's exit is a call too, of the instruction after the next.
function machine_code.divisions(instructions)
  local count = machine_code.count(instructions, "^I2F[%w.]*%.RP", "^U?IMAD%.HI")
  for _, instruction in ipairs(instructions) do
    local is_call, target = instruction.opcode:find("^CALL"), instruction.text:match("0x(%x+)$")
    if is_call and tonumber(target or "0", 16) ~= instruction.address + 32 then count = count + 1 end
  end
  return count
end

return machine_code
