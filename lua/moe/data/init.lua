-- Batches, labelled images and texts from files, and corpora.
local idx = require "moe.data.idx"
local image = require "moe.data.image"
local image_folder = require "moe.data.image_folder"
local labelled = require "moe.data.labelled"

return {
  Loader = require "moe.data.loader",
  read_folder = require "moe.data.folder",
  read_idx_folder = idx.folder,
  read_cifar10 = require("moe.data.cifar").read,
  read_image_folder = image_folder.read,
  list_images = image_folder.list,
  read_image = image.read,
  write_png = image.write_png,
  read_idx = idx.read,
  Texts = require "moe.data.texts",
  read_text = require("moe.formats.files").read_text,
  read_labelled = labelled.read,
  read_fortunes = labelled.read_fortunes,
  prepare_corpus = require "moe.data.prepare",
  Corpus = require("moe.data.corpus").open,
  CorpusLoader = require "moe.data.corpus.loader",
  read_examples = require "moe.data.examples",
  ClickLog = require "moe.data.clicks",
}
