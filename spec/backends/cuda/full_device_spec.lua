-- The pool and the collector on a device that is nearly full. Each release waits for a GPU, so a steady loop has none.
local emulator = require "spec.support.emulator"

if not emulator then return end

local function prints(wanted, script)
  assert.same({ wanted, 0 }, { emulator.in_new_process("MOE_DEVICE=cuda CUDA_EMU_POISON=0", script) })
end

-- Each way leaves `bytes` to the pool, beside what it holds.
local FILLERS = {
  ["a memory limit"] = "function fill(bytes) moe.set_memory_limit(moe.memory().used + bytes) end ",
  ["the device's memory"] = "fill = emu.cuda_emu_leave_free ",
}

local COUNTS = [[
  function print_counts(fn)
    local allocations, waits = emu.cuda_emu_allocations(), emu.cuda_emu_host_syncs()
    fn()
    print(tonumber(emu.cuda_emu_allocations() - allocations), tonumber(emu.cuda_emu_host_syncs() - waits))
  end
  function bytes(count) return moe.empty({ count }, { dtype = "uint8" }) end
  function settle() collectgarbage() collectgarbage() moe.empty_cache() end
]]

for name, filler in pairs(FILLERS) do
  describe(("near the end of %s #cuda"):format(name), function()
    local function check(wanted, script) prints(wanted, filler .. COUNTS .. script) end

    it(
      "a steady training step neither allocates nor waits",
      function()
        check(
          "0\t0\n",
          [[local held = bytes(2 ^ 28)
        local model = moe.models.Decoder { model_type = "mixtral", vocab_size = 32, hidden_size = 16,
          intermediate_size = 16, num_hidden_layers = 1, num_attention_heads = 2, num_key_value_heads = 1,
          num_experts = 2, num_experts_per_tok = 2 }
        local optimizer, ids = moe.optim.AdamW(model), moe.randint(32, { 1, 16 })
        local function steps(count)
          for _ = 1, count do
            optimizer:zero_grad()
            moe.cross_entropy(model(ids):view(-1, 32), ids:view(-1)):backward()
            optimizer:step()
          end
        end
        steps(2)
        settle()
        local at_rest = moe.memory().used
        collectgarbage("stop")
        moe.reset_peak_memory()
        steps(1)
        local of_a_step = moe.memory().peak - at_rest
        settle()
        collectgarbage("stop") -- Lua's own collections come far less often than the steps of a large model.
        fill(2 * of_a_step)
        steps(6)
        print_counts(function() steps(6) end)]]
        )
      end
    )

    it(
      "garbage is collected before it has taken half of the room",
      function()
        check(
          "true\n",
          [[local held = bytes(2 ^ 28)
        fill(2 ^ 23)
        for _ = 1, 100 do bytes(2 ^ 19) end
        print(moe.memory().peak - 2 ^ 28 <= 2 ^ 22 + 2 ^ 20)]]
        )
      end
    )

    it(
      "a dead tensor's block is taken before an idle one is released",
      function()
        check(
          "0\t0\n",
          [[local held = bytes(2 ^ 28)
        fill(2 ^ 22)
        bytes(2 ^ 20):free()
        local dying = bytes(3 * 2 ^ 20)
        moe.ones({ 1 }, { device = "cpu" }) -- Lets the collector run while that one lives.
        dying = nil
        print_counts(function() bytes(3 * 2 ^ 20) end)]]
        )
      end
    )

    it(
      "only as many idle blocks are released as make room",
      function()
        check(
          "1\t2\n6\n",
          [[local blocks = { bytes(0) }
        fill(2 ^ 23)
        for i = 2, 9 do blocks[i] = bytes(2 ^ 20) end
        for i = 2, 9 do blocks[i]:free() end
        print_counts(function() blocks[2] = bytes(2 ^ 21) end)
        print(moe.memory().cached / 2 ^ 20)]]
        )
      end
    )
  end)
end
