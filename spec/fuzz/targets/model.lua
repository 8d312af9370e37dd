-- A Hugging Face model's config.json, its index, and its other JSON files. The first byte chooses the weights.
local core = require "moe.core"
local files = require "moe.formats.files"
local fuzz = require "spec.fuzz.support"
local moe = require "moe"

local CASES = core.real_path("spec/fixtures/cases")
local DOCUMENTS =
  { "config.json", "generation_config.json", "preprocessor_config.json", "model.safetensors.index.json" }

local folders, seeds = {}, {}

local function add_case(name)
  local folder, texts = fuzz.folder .. "/" .. name, {}
  core.make_folder(folder)
  for _, file in ipairs(files.list(CASES .. "/" .. name)) do
    if file:find("^model.*%.safetensors$") then
      core.link_path(CASES .. "/" .. name .. "/" .. file, folder .. "/" .. file)
    end
  end
  for i, document in ipairs(DOCUMENTS) do
    local path = CASES .. "/" .. name .. "/" .. document
    texts[i] = core.path_kind(path) and fuzz.read(path):gsub("%s+", "") or "{}"
  end
  if name == "hf_vit" then
    texts[3] = '{"do_rescale":true,"rescale_factor":0.004,"image_mean":[0.5],"image_std":0.5}'
  end
  seeds[#seeds + 1] = string.char(#folders) .. fuzz.joined(texts)
  folders[#folders + 1] = folder
end

for _, name in ipairs(files.list(CASES)) do
  if name:find("^hf_") then add_case(name) end
end

-- The settings of these two are checked when they are used, and the error then names the call.
local function use(model)
  if model.preprocess then return model(model:preprocess("spec/fixtures/samples/rgb.png")) end
  return model:generate({ 0 }, { max_new_tokens = 1, num_return_sequences = 1 })
end

local function run(input)
  local folder, parts = folders[(input:byte() or 0) % #folders + 1], fuzz.parts(input:sub(2), #DOCUMENTS)
  for i, document in ipairs(DOCUMENTS) do
    fuzz.write(folder .. "/" .. document, parts[i])
  end
  local model, refusal = fuzz.try(moe.hf.load, folder)
  if model then pcall(use, model) end
  return model, refusal
end

local SOURCES = {
  "moe.hf.config",
  "moe.hf.config_keys",
  "moe.hf.rope_config",
  "moe.models.decoder.families",
  "moe.models.decoder.resolve",
  "moe.models.decoder.generation_config",
  "moe.models.image_processor",
  "moe.models.vit",
}

return { seeds = seeds, run = run, sources = SOURCES, is_json = true }
