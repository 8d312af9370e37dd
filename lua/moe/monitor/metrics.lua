local check = require "moe.util.check"
local core = require "moe.core"

local metrics = {}

---The area under the ROC curve: the chance that a positive example scores above a negative one, with ties as half.
---@param scores moe.Tensor
---@param labels moe.Tensor Nonzero for a positive example.
---@return number
function metrics.roc_auc(scores, labels)
  local count = check.value("roc_auc", "the scores", "tensor", scores):numel()
  if check.value("roc_auc", "the labels", "tensor", labels):numel() ~= count then
    check.fail("roc_auc: there are %d scores, but %d labels", count, labels:numel())
  end
  local sorted, order = scores:detach():to("cpu"):flatten():sort()
  local is_positive = labels:to("cpu"):flatten():ne(0):long():index_select(1, order)
  local positives = is_positive:sum():item()
  if positives == 0 or positives == count then check.fail("roc_auc: it takes both positive and negative labels") end
  if sorted:float():isnan():any():item() then check.fail("roc_auc: a score is NaN") end
  -- Counted in integers for each run of equal scores, which is exact for any number of examples.
  local none = core.zeros({ count }, "int64", "cpu", 0)
  local run =
    core.cat({ none:narrow(1, 1, 1), sorted:narrow(1, 2, count - 1):ne(sorted:narrow(1, 1, count - 1)):long() })
  run = run:cumsum(1)
  local above, below = none:index_add(1, run, is_positive), none:index_add(1, run, 1 - is_positive)
  return (above * (2 * below:cumsum(1) - below)):sum():item() / (2 * positives * (count - positives))
end

return metrics
