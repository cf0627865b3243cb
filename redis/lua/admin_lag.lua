-- Measures a group, without changing anything.
-- KEYS: its leases, then each stream and its delayed set. ARGV: the group, and whether the last stream is its private one.
-- Returns the backlog or -1, the oldest unfinished ID or '', the live members, and whether that last stream exists.
local total, oldest, members, now, last = 0, '', 0, clock(), 1
local function see(id)
  if oldest == '' or precedes(id, oldest) then oldest = id end
end

for _, lease in pairs(fields(redis.call('HGETALL', KEYS[1]))) do
  local expiry, shard = string.match(lease, '(%d+) %S+ (%S+)')
  if shard == '-1' and tonumber(expiry) > now then members = members + 1 end
end

local unknown = false
for i = 2, #KEYS, 2 do
  local private = ARGV[2] == '1' and i == #KEYS - 1
  local group = redis.call('EXISTS', KEYS[i]) == 1 and groupInfo(KEYS[i], ARGV[1])
  if not group and not private then return {err = 'NOGROUP there is no such consumer group'} end
  if group then
    total = total + group.pending + redis.call('ZCARD', KEYS[i + 1])
    if group.pending > 0 then see(redis.call('XPENDING', KEYS[i], ARGV[1], '-', '+', 1)[1][1]) end
    local after = '(' .. group['last-delivered-id']
    local first = redis.call('XRANGE', KEYS[i], after, '+', 'COUNT', 1)[1]
    if first then
      see(first[1])
      local unread = group.lag or 0
      if private then
        unread = redis.call('XLEN', KEYS[i]) - group.pending
      elseif unread <= 0 then -- After a deletion or a move, the server may not know.
        unread = #redis.call('XRANGE', KEYS[i], after, '+', 'COUNT', 1000)
        unknown = unknown or unread == 1000
      end
      total = total + unread
    end
  else
    last = 0
  end
end
return {unknown and -1 or total, oldest, members, last}
