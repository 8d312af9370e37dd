-- The samples of one format version, on two ranks:  formats.lua COPY_OF_ITS_FOLDER
local harness = require "spec.distributed.ranks.harness"
local sample = require "spec.formats.sample"

harness.test("one rank's checkpoint", sample.check, arg[1] .. "/one-rank", 1)
harness.test("two ranks' checkpoint", sample.check, arg[1] .. "/two-ranks", 2)
harness.test("two ranks' table", sample.check_table, arg[1] .. "/two-ranks")
harness.test("saving again", sample.save, arg[1] .. "/today")
harness.finish()
