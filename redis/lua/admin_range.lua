-- Reads entries without taking them.
-- KEYS: a stream. ARGV: the range's two ends, a count, and a group whose finished entries are left out, or ''.
-- Returns the entries in MessagePack, and the last ID looked at or ''.
local stream, from, to, count, name = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local group, entries, last = name ~= '' and groupInfo(stream, name), {}, ''
if group then
  local head = group['last-delivered-id']
  for _, pending in ipairs(redis.call('XPENDING', stream, name, from, to, count)) do
    last = pending[1]
    entries[#entries + 1] = redis.call('XRANGE', stream, last, last)[1]
  end
  if last ~= '' then return {cmsgpack.pack(entries), last} end
  if from == '-' or precedes(from, head) then from = '(' .. head end
end
entries = redis.call('XRANGE', stream, from, to, 'COUNT', count)
if #entries > 0 then last = entries[#entries][1] end
return {cmsgpack.pack(entries), last}
