-- The JSON files of a saved model. Each starts as the file that was loaded, and only the settings that have changed are
-- written into it, in spellings that both transformers 4 and 5 read. A file with no change keeps its very text.
local check = require "moe.util.check"
local choose_family = require "moe.hf.choose_family"
local config = require "moe.hf.config"
local documents = require "moe.hf.documents"
local families = require "moe.models.decoder.families"
local image_processor = require "moe.models.image_processor"
local json = require "moe.formats.json"
local nested = require "moe.util.nested"
local nn = require "moe.nn"
local origin = require "moe.hf.origin"
local resolve = require "moe.models.decoder.resolve"
local verify = require "moe.hf.verify"
local vit = require "moe.models.vit"

local saved_texts = {}

local CONFIG = "config.json"

-- Has `change` edit the object in a file, which is made if it is missing.
local function edit(texts, name, change)
  local document = json.decode(texts[name] or "{}", json.null)
  change(document)
  if not texts[name] or not nested.equal(document, json.decode(texts[name], json.null)) then
    texts[name] = documents.encode(document, texts[name])
  end
end

local function apply_changes(document, old, new)
  for key in pairs(check.merge(old, new)) do
    if not nested.equal(old[key], new[key]) then document[key] = new[key] end
  end
end

---The options that loading these files will give.
---@param texts table<string, string>
---@return table
function saved_texts.options(texts) return config.options("hf.save", json.decode(texts[CONFIG], false)) end

local function set_class(document, class)
  local is_listed = type(document.architectures) == "table" and document.architectures[1] == class
  if document.architectures ~= nil and document.architectures ~= json.null and not is_listed then
    document.architectures = { class }
  end
end

-- ---- Decoders

local ROPE = check.set "rope_theta rope_scaling partial_rotary_factor"

local function write_rope(document, settings, family)
  document.rope_parameters, document.original_max_position_embeddings = nil, nil
  document.rope_theta = settings.rope_theta
  document.rope_scaling = config.family_options(family, settings).rope_scaling or json.null
  if family.settings.partial_rotary_factor then document.partial_rotary_factor = settings.partial_rotary_factor end
end

local function write_setting(document, settings, family, name)
  local value, spellings = settings[name], family.aliases[name] or { name }
  for _, spelling in ipairs { name, unpack(spellings) } do
    document[spelling] = nil
  end
  document[spellings[1]] = value == false and family.options[name][1] ~= "boolean" and json.null or value
  if ROPE[name] then
    write_rope(document, settings, family)
  elseif name == "mlp_only_layers" then
    document.decoder_sparse_step = 1
  elseif (name == "num_hidden_layers" or name == "sliding_window") and not settings.layer_types then
    document.layer_types = nil
  end
  -- transformers fails on the routers' logits once no layer has a router.
  local is_dense = #settings.mlp_only_layers == settings.num_hidden_layers
  if is_dense and family.has_experts and document.output_router_logits == true then
    document.output_router_logits = false
  end
  if family.write then family.write(document, settings) end
end

local function keys_of(family) return check.merge(family.settings, check.set(family.keys)) end

-- The keys of the old family go, since the new one may read them in another way.
local function change_family(document, settings, family)
  local old, kept = families.find(document.model_type or false) or family, keys_of(family)
  for key in pairs(keys_of(old)) do
    for _, spelling in ipairs(kept[key] == nil and { key, unpack(old.aliases[key] or {}) } or {}) do
      document[spelling] = nil
    end
  end
  document.model_type, document.architectures = family.model_type, { family.class }
  document.auto_map, document.hidden_act = nil, settings.activation == "silu" and "silu" or nil
  if not family.settings.sliding_window then document.sliding_window = nil end
  for _, name in ipairs(check.sorted_keys(family.settings)) do
    write_setting(document, settings, family, name)
  end
end

-- Returns whether any setting differed.
local function write_differences(texts, settings, family)
  local old, differs = resolve("hf.save", saved_texts.options(texts)), false
  edit(texts, CONFIG, function(document)
    set_class(document, family.class)
    for _, name in ipairs(check.sorted_keys(family.settings)) do
      if not nested.equal(old[name], settings[name]) then
        write_setting(document, settings, family, name)
        differs = true
      end
    end
  end)
  return differs
end

local function write_decoder(texts, model)
  local is_new, settings, family = not texts[CONFIG], choose_family(model)
  edit(texts, CONFIG, function(document)
    if document.model_type ~= settings.model_type then change_family(document, settings, family) end
    for _, name in ipairs(is_new and { "bos_token_id", "eos_token_id" } or {}) do
      document[name] = model.generation_config[name] or json.null
    end
  end)
  -- A change can move a default that another setting relied on, as the number of heads moves head_dim.
  if write_differences(texts, settings, family) then write_differences(texts, settings, family) end
  if is_new or not nested.equal(origin.generation_settings(texts), model.generation_config) then
    local old = json.decode(texts[origin.GENERATION] or "{}")
    edit(texts, origin.GENERATION, function(document)
      apply_changes(document, old, model.generation_config)
      document._from_model_config = nil -- With it, transformers 4 lets config.json override this file.
    end)
  end
end

-- ---- Vision transformers

local function write_labels(document, model)
  local count, id2label, label2id = #model.classifier.weight, {}, {}
  local is_named = #check.sorted_keys(model.id2label) == count
  if not is_named and next(model.id2label) then
    check.warn(("hf.save: id2label does not name the %d classes, so they are saved as LABEL_0 and so on"):format(count))
  end
  for id = 0, count - 1 do
    local label = is_named and model.id2label[id] or "LABEL_" .. id
    id2label[tostring(id)], label2id[label] = label, id
  end
  if nested.equal(document.id2label, id2label) then return end
  local is_unnamed = (document.id2label or json.null) == json.null and not next(model.id2label)
  if is_unnamed and (document.num_labels or 2) == count then return end
  document.id2label, document.label2id, document.num_labels = json.object(id2label), json.object(label2id), nil
end

local function write_image_processor(texts, model, is_new)
  local old, file = origin.image_settings(texts)
  if not is_new and nested.equal(old, model.preprocessor_config) then return end
  local new = image_processor.with_size(model.preprocessor_config, unpack(model.patches.picture, 2))
  if not (new.image_processor_type or new.feature_extractor_type) then
    new = check.merge(new, { image_processor_type = "ViTImageProcessor" })
  end
  edit(
    texts,
    file,
    function(document) apply_changes(file == origin.PROCESSOR and document.image_processor or document, old, new) end
  )
  if file == origin.PROCESSOR then texts[origin.PREPROCESSOR] = nil end -- It was not in force, and is out of date.
end

local function write_vit(texts, model)
  for i, layer in ipairs(model.layers) do
    if type(layer) == "table" and getmetatable(layer.mlp) == nn.MoE then
      local text =
        "hf.save: layers.%d.mlp is not dense, and transformers has no ViT with experts; moe.save keeps any model"
      check.fail(text, i - 1)
    end
  end
  verify.class("classifier", model.classifier, nn.Linear)
  local is_new, new = not texts[CONFIG], check.merge(model.config, { num_hidden_layers = #model.layers })
  local old = is_new and {} or saved_texts.options(texts)
  check.value("hf.save", "config.model_type", { "vit" }, new.model_type)
  old.num_labels, old.dtype, new.num_labels = nil, nil, nil
  edit(texts, CONFIG, function(document)
    apply_changes(document, old, new)
    if is_new then document.architectures = {} end
    set_class(document, "ViTForImageClassification")
    write_labels(document, model)
  end)
  write_image_processor(texts, model, is_new)
end

---The text of each file but the weights and the tokenizer's.
---@param model moe.models.Decoder|moe.models.ViT
---@return table<string, string>
function saved_texts.of(model)
  local texts = check.merge(model._origin and model._origin.texts or {})
  local write = getmetatable(model) == vit.new and write_vit or write_decoder
  write(texts, model)
  return texts
end

---Has config.json name the single file or the index that is written, and the weights' type if one is given.
---@param texts table<string, string>
---@param dtype? string
---@param quantization_config? table
function saved_texts.describe_weights(texts, dtype, quantization_config)
  edit(texts, CONFIG, function(document)
    document.transformers_weights, document.quantization_config = nil, quantization_config
    if not dtype then return end
    local has_neither = not document.dtype and not document.torch_dtype
    for _, key in ipairs { "dtype", "torch_dtype" } do
      if has_neither or document[key] then document[key] = dtype end
    end
  end)
end

return saved_texts
