-- Finishes some entries for a group. Those before them stay pending.
-- KEYS: a stream. ARGV: the group, then IDs in rising order.
local stream, name = KEYS[1], ARGV[1]
local group = groupInfo(stream, name)
if not group then
  local info = fields(redis.call('XINFO', 'STREAM', stream))
  redis.call('XGROUP', 'CREATE', stream, name, '0', 'ENTRIESREAD', digits(info['entries-added'] - info.length))
end
local head = group and group['last-delivered-id'] or '0-0'
while precedes(head, ARGV[#ARGV]) do
  local reply = redis.call('XREADGROUP', 'GROUP', name, 'ferry:operator', 'COUNT', 64, 'STREAMS', stream, '>')
  if not reply then break end
  head = reply[1][2][#reply[1][2]][1]
end
return redis.call('XACK', stream, name, unpack(ARGV, 2))
