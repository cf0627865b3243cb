-- Acknowledges entries, if the lane's lease is live: at most once depends on that.
-- KEYS: the leases, the stream. ARGV: the group, the token, whether to delete them too, the IDs.
if not leased(KEYS[1], ARGV[2], clock()) then return fenced end
for first = 4, #ARGV, 1000 do
  local last = math.min(first + 999, #ARGV)
  redis.call('XACK', KEYS[2], ARGV[1], unpack(ARGV, first, last))
  if ARGV[3] == '1' then redis.call('XDEL', KEYS[2], unpack(ARGV, first, last)) end
end
return 1
