-- Takes over entries that dead consumers left pending, if the lane's lease is live.
-- They go to a consumer of their own, because they may lie on either side of the lane's cursor.
-- KEYS: the leases, the stream.
-- ARGV: the group, the token, a limit in bytes, how long another program's consumer may idle,
-- then pairs of ID and consumer.
-- Returns the entries, the IDs of those that were deleted, and how many pairs it got through.
local stream, group, token, budget = KEYS[2], ARGV[1], ARGV[2], tonumber(ARGV[3])
if not leased(KEYS[1], token, clock()) then return fenced end
local me, chunks, deleted, done = 'ferry:' .. token .. ':adopted', {}, {}, 0

for i = 5, #ARGV, 2 do
  local id, from = ARGV[i], ARGV[i + 1]
  local patience = string.find(from, '^ferry:[%w-]') and 0 or tonumber(ARGV[4])
  local pending = redis.call('XPENDING', stream, group, id, id, 1)[1]
  if pending and (pending[2] == me or (pending[2] == from and pending[3] >= patience)) then
    local entries = redis.call('XCLAIM', stream, group, me, 0, id)
    if #entries == 0 then
      deleted[#deleted + 1] = id -- Claiming has cleared it.
    else
      chunks[#chunks + 1] = cmsgpack.pack(entries)
      budget = budget - #chunks[#chunks]
    end
  end
  done = done + 1
  if budget <= 0 then break end
end
return {chunks, deleted, done}
