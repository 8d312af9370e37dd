-- One working object of each public class, for misuse.lua to start from. Every size is 2, so that most things fit.
local arguments = require "spec.stress.arguments"
local moe = require "moe"
local nn = moe.nn

local objects = {}

local LAYER = { d_model = 2, d_ff = 2, num_experts = 2 }
local DECODER = { model_type = "mixtral", vocab_size = 4, hidden_size = 2, intermediate_size = 2 }
DECODER.num_hidden_layers, DECODER.num_attention_heads, DECODER.num_key_value_heads = 1, 1, 1
DECODER.num_experts, DECODER.max_position_embeddings = 2, 8
local VISION = { image_size = 2, patch_size = 1, num_channels = 2, hidden_size = 2, intermediate_size = 2 }
VISION.num_hidden_layers, VISION.num_attention_heads = 1, 1
local VIT_MOE = { img_size = 2, patch_size = 1, in_chans = 2, num_classes = 2, depth = 2, d_model = 2, d_ff = 2 }
VIT_MOE.num_heads, VIT_MOE.d_kv, VIT_MOE.num_experts, VIT_MOE.capacity_factor = 1, 2, 2, 1

local layer, bag, optimizer

function objects.train()
  local y, plan = layer(bag(moe.randint(4, { 2, 2 })))
  optimizer:zero_grad()
  local loss = y:square():mean() + plan.loss
  loss:backward()
  return optimizer:step(), plan, y
end

local function keep_all(...)
  for i = 1, select("#", ...) do
    arguments.keep((select(i, ...)))
  end
end

local function keeping_context(logits, ctx)
  arguments.keep(ctx)
  return moe.route.plan { experts = moe.route.choose(logits, 1), weights = logits:narrow(2, 1, 1) }
end

local function write(path, bytes)
  local file = assert(io.open(path, "w"))
  file:write(bytes)
  file:close()
end

-- Later calls may overwrite these.
write("texts.csv", "label,text\na,b\nc,d\n")
write("ids.idx", "\0\0\8\1\0\0\0\2\1\1")
moe.data.write_png("image.png", moe.ones({ 3, 2, 2 }, { dtype = "uint8" }))
moe.save("saved", { a = moe.ones { 2, 2 } })
moe.hf.save("model", moe.models.Decoder(DECODER))

local function keep_readers()
  local tokenizer = moe.hf.byte_tokenizer()
  write("clicks", ("1\t2\tab\n"):rep(4))
  moe.safetensors.save("objects", { a = moe.ones { 2, 2 } })
  keep_all(moe.data.ClickLog("clicks", { batch_size = 2, buckets = 4 }), moe.safetensors.open("objects"))
  write("examples", ('{"text": "ab"}\n'):rep(2))
  keep_all(moe.data.read_examples("examples", tokenizer, { max_length = 2 }))
  local corpus =
    moe.data.prepare_corpus("examples", "corpus", { tokenizer = tokenizer, format = "jsonl", overwrite = true })
  keep_all(corpus, moe.data.CorpusLoader(corpus, { batch_size = 2, length = 1 }))
  keep_all(moe.data.Loader({ moe.ones { 4, 2 } }, { batch_size = 2 }), moe.data.Texts { "a b", "c" }, tokenizer)
end

local function keep_causal_blocks()
  local rotary = nn.RotaryEmbedding { dim = 2 }
  local latent = { d_model = 2, num_heads = 1, kv_lora_rank = 2, qk_nope_head_dim = 2, qk_rope_head_dim = 2 }
  latent.v_head_dim, latent.rotary = 2, rotary
  keep_all(rotary, nn.GroupedQueryAttention { d_model = 2, num_heads = 1, rotary = rotary }, nn.LatentAttention(latent))
  keep_all(nn.CausalConv1d { channels = 2 }, nn.ShortConv { d_model = 2 })
  keep_all(nn.GatedDeltaNet { d_model = 2, num_heads = 1, key_dim = 2 })
end

-- Random calls overwrite the fields of what is kept, so each object is made anew.
function objects.fill()
  arguments.forget()
  layer, bag = nn.MoE(LAYER), nn.CachedEmbeddingBag(4, 2, { cache_rows = 2 })
  optimizer = moe.optim.AdamW { { params = bag, rule = "RowWiseAdagrad" }, layer }
  keep_all(layer, layer.gate, layer.experts, bag, optimizer, objects.train())
  keep_all(nn.Linear(2, 2), nn.LayerNorm(2), nn.RMSNorm(2), nn.Dropout(), nn.DropPath(0.5), nn.Embedding(2, 2))
  keep_all(nn.MLP { d_model = 2, d_ff = 2 }, nn.SelfAttention { d_model = 2, num_heads = 1 }, nn.Sequential { layer })
  keep_all(nn.EmbeddingBag(2, 2), nn.ParallelCachedEmbeddingBag(4, 2), moe.models.KVCache())
  local collection =
    nn.EmbeddingBagCollection { tables = { { name = "a", num_embeddings = 4, embedding_dim = 2 } }, cache_ratio = 0.5 }
  keep_all(collection, nn.KeyedJaggedTensor { keys = { "a" }, values = moe.arange(1), offsets = moe.arange(2) })
  keep_all(moe.models.Decoder(DECODER), moe.models.ViT(VISION), moe.models.ViTMoE(VIT_MOE))
  keep_all(moe.lora.apply(moe.models.Decoder(DECODER), { rank = 2 }))
  keep_all(moe.route.apply(keeping_context, moe.randn { 2, 2 }), moe.profile(objects.train))
  keep_all(moe.optim.schedule.constant(), layer:register_forward_hook(function() end))
  local grouped = nn.GroupedLinear(2, 2, 2)
  keep_all(grouped, moe.optim.Muon(grouped), moe.optim.WeightAverage(grouped))
  keep_all(grouped.weight:register_hook(arguments.callback()))
  local world = moe.parallel.mesh().world
  keep_all(moe.parallel.mesh(), world, world:all_reduce(moe.ones { 2 }, { async = true }))
  keep_all(moe.Report("run"), moe.Progress { total = 2 })
  keep_readers()
  keep_causal_blocks()
end

return objects
