-- The Redis store's atomic steps. ARGV is the step's name, the time, this process's token, a session's id and JSON.
-- Amounts stay strings, because Lua's numbers would round them.
local now, token, id, given = tonumber(ARGV[2]), ARGV[3], ARGV[4], cjson.decode(ARGV[5])
local call, steps = redis.call, {}
local EXPIRING = { "session", "events", "inbox", "blobs" }

local function key(kind, name) return "reinlog:" .. kind .. (name and ":" .. name or "") end
local function get(name, field) return call("HGET", key("session", name), field) end
local function set(name, fields)
  local flat = {}
  for field, value in pairs(fields) do flat[#flat + 1], flat[#flat + 2] = field, value end
  call("HSET", key("session", name), unpack(flat))
end
local function exists(name) return call("EXISTS", key("session", name)) == 1 end

local function family(name)
  local names = { name }
  for _, member in ipairs(names) do
    for _, child in ipairs(call("SMEMBERS", key("children", member))) do names[#names + 1] = child end
  end
  return names
end

-- `ours` answers for this process, which knows best what it runs.
local function is_owned(name, ours)
  local owner = get(name, "owner")
  if owner == token then return ours end
  return owner and call("PUBSUB", "NUMSUB", key("owner", owner))[2] > 0
end

local function holds(name, number, epoch) return get(name, "key") == number and get(name, "epoch") == epoch end

local function purge(name)
  for _, member in ipairs(family(name)) do
    for _, kind in ipairs(EXPIRING) do call("UNLINK", key(kind, member)) end
    for _, link in ipairs(call("SMEMBERS", key("links", member))) do call("SADD", key("erasures"), link) end
    call("UNLINK", key("links", member), key("children", member))
    call("SREM", key("with_mail"), member)
    call("ZREM", key("all"), member)
  end
  local user = call("HGET", key("users"), name)
  if user then call("ZREM", key("of_user", user), name) end
  call("HDEL", key("users"), name)
  call("ZREM", key("tops"), name)
  call("ZREM", key("expiry"), name)
end

-- Redis drops an expired session's content by itself. This also clears what lists it.
local function purge_if_expired(name, ours)
  local at = call("ZSCORE", key("expiry"), name)
  if at and (not exists(name) or (tonumber(at) < now and not is_owned(name, ours))) then purge(name) end
end

local function set_expiry(name, at)
  for _, member in ipairs(family(name)) do
    for _, kind in ipairs(EXPIRING) do
      if at then call("PEXPIREAT", key(kind, member), at) else call("PERSIST", key(kind, member)) end
    end
  end
end

-- Nothing expires while it runs, waits for a person, or has mail.
local function expiry_of(name)
  local at = get(name, "expires_at")
  return at ~= "" and not get(name, "parent") and get(name, "status") ~= "requires_action"
    and call("SISMEMBER", key("with_mail"), name) == 0 and at
end

local function list_expiry(name)
  local at = expiry_of(name)
  if at then call("ZADD", key("expiry"), at, name) else call("ZREM", key("expiry"), name) end
end

local function insert(fields)
  purge_if_expired(id, given.runs_here)
  if exists(id) then return false end
  local number = call("INCR", key("last_key"))
  set(id, { key = number, epoch = 0, seq = 0 })
  set(id, fields)
  call("ZADD", key("all"), number, id)
  if fields.parent then
    call("SADD", key("children", fields.parent), id)
  else
    call("ZADD", key("tops"), number, id)
    if fields.user then
      call("HSET", key("users"), id, fields.user)
      call("ZADD", key("of_user", fields.user), number, id)
    end
  end
  return true
end

-- Bytes that JSON cannot carry follow the other arguments: blobs in the order of their digests, or events.
local function add_blobs()
  for n, digest in ipairs(given.digests or {}) do call("HSETNX", key("blobs", id), digest, ARGV[5 + n]) end
end

local function add_events(first, from, to)
  local last = tonumber(get(id, "seq"))
  for n = from, to do
    if first > last then call("XADD", key("events", id), first .. "-0", "e", ARGV[n]) end
    first = first + 1
  end
  if first - 1 > last then set(id, { seq = first - 1 }) end
  return last
end

local function add_mail(mail)
  add_blobs()
  for _, body in ipairs(mail) do
    call("XADD", key("inbox", id), call("HINCRBY", key("session", id), "last_mail", 1) .. "-0", "m", body)
    call("SADD", key("with_mail"), id)
  end
end

local function drop_mail(upto)
  if upto > 0 then
    call("XTRIM", key("inbox", id), "MINID", upto + 1)
    if call("XLEN", key("inbox", id)) == 0 then call("SREM", key("with_mail"), id) end
  end
end

function steps.create()
  if insert(given.fields) then add_mail(given.mail) end
end

-- Whole sessions from another store.
function steps.write()
  local from = 6
  for _, copy in ipairs(given.sessions) do
    id = copy.id
    if insert(copy.fields) then
      add_mail(copy.mail)
      add_events(1, from, from + copy.events - 1)
      for _, link in ipairs(copy.links) do call("SADD", key("links", id), link) end
      list_expiry(id)
    end
    from = from + copy.events
  end
end

local function bodies(stream)
  local found = {}
  for n, entry in ipairs(call("XRANGE", stream, "-", "+")) do found[n] = entry[2][2] end
  return found
end

function steps.read()
  local found = { "read" }
  for _, name in ipairs(given.ids) do
    if exists(name) then
      local row = { name, call("HMGET", key("session", name), unpack(given.names)) }
      if given.with_content then
        row[3], row[4] = bodies(key("events", name)), bodies(key("inbox", name))
        row[5], row[6] = call("SMEMBERS", key("links", name)), call("HKEYS", key("blobs", name))
      end
      found[#found + 1] = row
    end
  end
  return found
end

local function passes(name)
  local search = given.search
  if not search then return true end
  local status, words, user, agent = unpack(call("HMGET", key("session", name), "status", "words", "user", "agent"))
  return status and status:sub(1, #given.status) == given.status
    and (words:find(given.words, 1, true) or search == name or search == user or search == agent)
end

function steps.find()
  local names = call("ZREVRANGEBYSCORE", given.index, "(" .. given.below, "-inf", "LIMIT", 0, given.count)
  local found = { "found", #names == given.count and call("ZSCORE", given.index, names[#names]) or "" }
  for _, name in ipairs(names) do
    if passes(name) then found[#found + 1] = name end
  end
  return found
end

function steps.claim()
  local parent = given.fields.parent
  if parent and not holds(parent, given.parent_key, given.parent_epoch) then return { "stale" } end
  purge_if_expired(id, false)
  for _, name in ipairs(call("ZRANGEBYSCORE", key("expiry"), "-inf", "(" .. ARGV[2], "LIMIT", 0, 5)) do
    purge_if_expired(name, true)
  end
  if given.create then insert(given.fields) end
  if not exists(id) then return { "missing" } end
  if get(id, "parent") ~= (parent or false) then return { "child", get(id, "parent") } end
  if get(id, "user") ~= (given.fields.user or false) then return { "user" } end
  if is_owned(id, false) then return { "busy" } end
  set(id, { owner = token })
  set_expiry(id, nil)
  return { "taken", get(id, "key"), call("HINCRBY", key("session", id), "epoch", 1) }
end

function steps.evict()
  if not exists(id) then return { "missing" } end
  for _, member in ipairs(family(id)) do
    call("HINCRBY", key("session", member), "epoch", 1)
    call("HDEL", key("session", member), "owner")
  end
end

function steps.post()
  if not exists(id) then return { "missing" } end
  add_mail(given.mail)
  local expires_at = tonumber(get(id, "expires_at"))
  local renewed = expires_at and string.format("%.0f", expires_at - get(id, "updated_at") + now)
  set(id, { updated_at = ARGV[2], expires_at = renewed })
  set_expiry(id, nil)
  list_expiry(id)
end

function steps.delete()
  local deleted = 0
  for name, ours in pairs(given.sessions) do
    if get(name, "parent") then return { "child", get(name, "parent") } end
    if not given.before and is_owned(name, ours) then return { "running", name } end
  end
  for name, ours in pairs(given.sessions) do
    local is_due = not given.before or not exists(name) or (tonumber(get(name, "updated_at")) < given.before
      and get(name, "status") ~= "requires_action" and not is_owned(name, ours))
    if is_due then
      deleted = deleted + (exists(name) and 1 or 0)
      purge(name)
    end
  end
  return { "deleted", deleted }
end

-- The rest need the lease.
local leased = {}

function leased.release()
  call("HDEL", key("session", id), "owner")
  list_expiry(id)
  set_expiry(id, expiry_of(id) or nil)
end

function leased.append()
  if given.first > tonumber(get(id, "seq")) + 1 then return { "lost" } end
  local known = add_events(given.first, 6, #ARGV)
  if tonumber(get(id, "seq")) > known then
    set(id, given.fields)
    for _, spent in ipairs(given.spent) do
      if spent.seq > known then
        call("SADD", key("days"), spent.day)
        for field, amount in pairs(spent.amounts) do call("HINCRBY", key("spend", spent.day), field, amount) end
      end
    end
    if given.ends_hold then call("HDEL", key("holds"), given.key) end
  end
  drop_mail(given.mail_upto)
  list_expiry(id)
end

function leased.drop_mail() drop_mail(given.mail_upto) end
function leased.put_blobs() add_blobs() end
function leased.link() call("SADD", key("links", id), given.link) end

if steps[ARGV[1]] then return steps[ARGV[1]]() or { "done" } end
if not holds(id, given.key, given.epoch) then return { "stale" } end
return leased[ARGV[1]]() or { "done" }
