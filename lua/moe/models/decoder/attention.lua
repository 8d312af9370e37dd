local GroupedQueryAttention = require "moe.nn.causal.grouped_query_attention" --[[@as any]]

---A decoder's attention, which follows edits of the model's config.
---@class moe.models.DecoderAttention: moe.nn.GroupedQueryAttention
---@nodoc
local Attention = GroupedQueryAttention:extend("Attention")

function Attention:init(options, config, is_sliding)
  GroupedQueryAttention.init(self, options)
  self._config, self.is_sliding = config, is_sliding
end

-- The options that it was given come first.
function Attention:_settings()
  local config = self._config
  return {
    sliding_window = self.sliding_window or self.is_sliding and config.sliding_window or nil,
    clip_qkv = self.clip_qkv or config.clip_qkv,
    scale = self.scale or config.attention_multiplier,
    dropout = self.dropout > 0 and self.dropout or config.attention_dropout,
  }
end

return Attention
