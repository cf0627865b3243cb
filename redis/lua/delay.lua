-- Withholds an entry. It runs once for each record, so it stands alone.
-- KEYS: the stream, its delayed set. ARGV: the delay, a unique name, the entry's fields.
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local time, delay = redis.call('TIME'), table.remove(ARGV, 1)
local due = time[1] * 1000 + math.ceil(time[2] / 1000) + delay
local name = table.remove(ARGV, 1)
return redis.call('ZADD', KEYS[2], string.format('%.0f', due), name .. ':' .. cmsgpack.pack(ARGV))
