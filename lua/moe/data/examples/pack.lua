-- Fitting sequences into rows of one length.

---Best fit, longest first: each goes to the fullest row that has room for it.
---@param lengths integer[] None above `capacity`.
---@param capacity integer
---@return integer[][] rows The positions in `lengths` of each row's sequences.
return function(lengths, capacity)
  local order, rows, by_room = {}, {}, {}
  for i = 1, #lengths do
    order[i] = i
  end
  table.sort(order, function(a, b) return lengths[a] > lengths[b] or (lengths[a] == lengths[b] and a < b) end)
  for _, i in ipairs(order) do
    local room = lengths[i]
    while room < capacity and not (by_room[room] and by_room[room][1]) do
      room = room + 1
    end
    if room == capacity then rows[#rows + 1] = {} end
    local row, left = room == capacity and rows[#rows] or table.remove(by_room[room]), room - lengths[i]
    row[#row + 1], by_room[left] = i, by_room[left] or {}
    table.insert(by_room[left], row)
  end
  return rows
end
