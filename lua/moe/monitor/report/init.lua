local Metrics = require "moe.monitor.report.metrics"
local Watch = require "moe.monitor.report.watch"
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local page = require "moe.monitor.report.page"
local schemas = require "moe.util.schemas"
local survey = require "moe.monitor.report.survey"
local text = require "moe.util.text"
local propagate_errors = require "moe.distributed.propagate_errors"
local tree = require "moe.nn.tree"

---The record of a training run, in a folder: metrics.jsonl, a TensorBoard file and report.html. Among ranks, all
---make the same calls, and rank 0 writes.
---@class moe.Report
---@field folder string
---@field package _options moe.ReportOptions
---@field package _metrics? moe.Metrics On rank 0.
---@field package _watch moe.Watch
---@field package _survey? moe.Survey
local Report = {}
Report.__index = Report

local RESERVED = { step = true, time = true, routing = true }

local function number_of(name, value)
  if check.is_tensor(value) and value:numel() == 1 then return value:detach():float():item() end
  if type(value) ~= "number" then
    check.fail("log: %s must be a number or a tensor of one element, not %s", name, check.describe(value))
  end
  return value
end

---Records some numbers, and since the last call each layer's load, its dropped routes and what its policy has logged.
---It waits for the device.
---@param step integer
---@param values? table<string, number|moe.Tensor> Names such as "loss/train" and "loss/test" share a chart.
function Report:log(step, values)
  local record = { step = check.value("log", "the step", "natural", step), time = os.time(), values = {} }
  for name, value in pairs(check.value("log", "the values", "table", values or {})) do
    if RESERVED[check.value("log", "each name", "string", name)] then
      check.fail("log: the name '%s' is the report's own", name)
    end
    record.values[text.printable(name)] = number_of(name, value)
  end
  local routing, logged = self._watch:take()
  record.routing, record.values = routing, check.merge(logged, record.values)
  if self._metrics then propagate_errors(self._metrics.add, self._metrics, record) end
end

---@class moe.SurveyOptions
---@field classes? string[] The name of label 0, of label 1, and so on.
---@field prepare? fun(batch: moe.Tensor): moe.Tensor Makes the model's input of a batch on the default device.
---@field num_images? integer How many to show.
---@field patch_size? integer For a model of your own, whose tokens end with an image's patches, row by row.
---@field batch_size? integer

local SURVEY = {
  classes = { "table" },
  prepare = { "callable" },
  num_images = { "natural", 10 },
  patch_size = { "count" },
  batch_size = { "count", 128 },
}
schemas.register(SURVEY, "Report:survey")

---Runs the model in evaluation, for the page to show which classes go to which experts and, if the inputs are
---images, a few of them with each patch in its expert's colour. Every rank passes the same inputs.
---@param inputs moe.Tensor [samples, ...]
---@param labels moe.Tensor [samples]
---@param options? moe.SurveyOptions
function Report:survey(inputs, labels, options)
  local model = self._options.model or check.fail("survey: the report was made without a model")
  self._survey = survey(model --[[@as moe.Module]], inputs, labels, check.options("survey", SURVEY, options))
end

---Writes report.html from all that is known so far, and returns its path.
---@return string
function Report:write()
  local path = self.folder .. "/report.html"
  if self._metrics then
    propagate_errors(
      files.replace,
      path,
      page.of_run(self._options.title or self.folder, self._metrics.history, self._survey)
    )
  end
  return path
end

---Writes report.html, and stops watching the model.
---@return string path
function Report:close()
  self._watch:stop()
  return self:write()
end

arguments.limit(Report)

---@class moe.ReportOptions
---@field model? moe.Module Its MoE layers are watched, and those that call `route.apply`.
---@field title? string
---@field done? integer The step at which a resumed run starts. The folder's records up to there stay.

local OPTIONS = { model = { "any" }, title = { "string" }, done = { "natural", 0 } }
schemas.register(OPTIONS, "moe.Report")

---@param folder string
---@param options? moe.ReportOptions
---@return moe.Report
return function(folder, options)
  local o = check.options("Report", OPTIONS, options)
  if o.model and not tree.is_module(o.model) then
    check.fail("Report: the model must be a module, not %s", check.describe(o.model))
  end
  if check.value("Report", "the folder", "string", folder) == "" then
    check.fail("Report: the folder's name is empty")
  end
  local metrics = core.job().rank == 0 and propagate_errors(Metrics, folder, o.done) or nil
  return setmetatable({ folder = folder, _options = o, _metrics = metrics, _watch = Watch(o.model) }, Report)
end
