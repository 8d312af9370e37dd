-- The expected pixels are from Pillow 13 and the Pillow processors of transformers 5.27.
local moe = require "moe"
local resample = require "moe.data.resample"
local support = require "spec.support"

local equal, raises = support.equal, support.raises

local function sample_image()
  return (moe.arange(35, { device = "cpu" }):square() * 7):remainder(256):to("uint8"):view(1, 5, 7)
end

local function preprocess(folder, settings)
  local model =
    moe.models.ViT { image_size = 4, patch_size = 2, hidden_size = 12, intermediate_size = 2, num_hidden_layers = 1 }
  moe.data.write_png(folder .. "/image.png", sample_image())
  settings.do_rescale, settings.do_normalize = false, settings.do_normalize or false
  model.preprocessor_config = settings
  return model:preprocess(folder .. "/image.png")[1][1]
end

describe("resizing", function()
  for filter, want in pairs {
    [0] = { { 192, 188, 240, 60, 192, 124 }, { 92, 39, 39, 0, 231, 220, 223, 223, 240 } },
    { { 53, 114, 206, 107, 120, 165 }, { 58, 98, 87, 84, 158, 100, 137, 212, 209 } },
    { { 68, 120, 191, 99, 123, 163 }, { 63, 91, 88, 87, 162, 111, 151, 200, 211 } },
    { { 60, 115, 200, 103, 119, 166 }, { 60, 95, 88, 82, 159, 100, 145, 206, 211 } },
    { { 70, 108, 215, 111, 94, 180 }, { 61, 111, 111, 72, 149, 87, 192, 192, 209 } },
    { { 76, 116, 198, 99, 121, 169 }, { 63, 97, 89, 71, 167, 102, 158, 197, 211 } },
  } do
    it(("gives the pixels of Pillow's filter %d"):format(filter), function()
      assert.same(want[1], resample.resize(sample_image(), 2, 3, filter):flatten():totable())
      assert.same(want[2], resample.resize(sample_image(), 1, 9, filter):flatten():totable())
    end)
  end
end)

describe("preprocess", function()
  it("follows the class, the size, the crop and the padding", function()
    local folder = support.scratch_folder(finally)
    for _, case in ipairs {
      { { feature_extractor_type = "DeiTFeatureExtractor", size = 4, crop_size = { 1, 3 } }, { { 109, 99, 185 } } },
      { { image_processor_type = "BitImageProcessorFast", size = 3, crop_size = 2 }, { { 67, 123 }, { 96, 185 } } },
      { { size = { shortest_edge = 4, longest_edge = 3 } }, { { 68, 120, 191 }, { 99, 123, 163 } } },
      { { size = { height = 2, width = 3 }, resample = 3 }, { { 60, 115, 200 }, { 103, 119, 166 } } },
      { { size = { max_height = 2, max_width = 9 } }, { { 83, 166 }, { 108, 146 } } },
      { { size = { 1, 2 }, do_center_crop = true, crop_size = { 2, 3 } }, { { 0, 0, 0 }, { 0, 95, 159 } } },
      { { size = { 1, 2 }, do_pad = true, pad_size = { 2, 3 } }, { { 95, 159, 0 }, { 0, 0, 0 } } },
      {
        { image_processor_type = "BeitImageProcessor", size = { 1, 2 }, resample = 2, do_pad = true, pad_size = 3 },
        { { 95, 159 } },
      },
      { { do_resize = false }, sample_image()[1]:totable() },
    } do
      equal(preprocess(folder, case[1]), case[2])
    end
  end)

  it("refuses by name what it cannot follow", function()
    local folder = support.scratch_folder(finally)
    raises("'ConvNextImageProcessor'", preprocess, folder, { image_processor_type = "ConvNextImageProcessor" })
    raises("resample", preprocess, folder, { resample = 9 })
    raises("longest_edge", preprocess, folder, { size = { longest_edge = 3 } })
    raises({ "size gives", "at most" }, preprocess, folder, { size = 1e5 })
    raises("crop_size", preprocess, folder, { do_center_crop = true })
    raises("pad_size is smaller", preprocess, folder, { do_pad = true, pad_size = 2 })
    raises("image_mean has 2 values", preprocess, folder, { do_normalize = true, image_mean = { 1, 2 } })
  end)
end)
