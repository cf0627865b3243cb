-- Moves a group, and forgets what it had pending.
-- KEYS: streams. ARGV: the group, and the ID to start after.
for _, stream in ipairs(KEYS) do
  local info, read = fields(redis.call('XINFO', 'STREAM', stream)), -1
  if ARGV[2] == '$' then
    read = info['entries-added']
  elseif ARGV[2] == '0' then
    read = info['entries-added'] - info.length
  end
  redis.call('XGROUP', 'DESTROY', stream, ARGV[1])
  redis.call('XGROUP', 'CREATE', stream, ARGV[1], ARGV[2], 'ENTRIESREAD', digits(read))
end
return 1
