-- Counts what a group has not finished.
-- KEYS: each stream and its delayed set, the private pair last. ARGV: the group.
local total = redis.call('XLEN', KEYS[#KEYS - 1]) + redis.call('ZCARD', KEYS[#KEYS])
for i = 1, #KEYS - 2, 2 do
  local group = groupInfo(KEYS[i], ARGV[1])
  if not group then return {err = 'NOGROUP the consumer group is gone'} end
  total = total + group.pending + redis.call('ZCARD', KEYS[i + 1])
  if #redis.call('XRANGE', KEYS[i], '(' .. group['last-delivered-id'], '+', 'COUNT', 1) > 0 then
    -- After a deletion the server may not know the lag.
    total = total + (group.lag and group.lag > 0 and group.lag or redis.call('XLEN', KEYS[i]))
  end
end
return total
