local text = require "moe.util.text"

-- The expected values are those of Python's bytes.decode with errors="replace".
it("invalid UTF-8 gets one U+FFFD for each stray byte or character that is cut short", function()
  for bytes, want in pairs {
    ["a\0é😀"] = "a\0é😀",
    ["a\240\159\152b\226\130"] = "a?b?",
    ["\128\191\195"] = "???",
    ["\237\160\128"] = "???",
    ["\224\128\128é\169"] = "???é?",
    ["\244\144\128\128\192\128"] = "??????",
  } do
    assert.equal((want:gsub("%?", text.REPLACEMENT)), text.lossy(bytes))
  end
end)
