"""The layout of the tables and buffers that Python fills and the kernels read."""

CACHE_LINE = 64

# Attention takes keys a segment at a time, at fixed positions, so its sums never depend on how a prompt was chunked.
SEGMENT = 128
STRIP = 32  # columns of keys or values that lie together in the cache
PLANES = 4  # streams that a segment's keys, or values, are dealt out to
QUERY_ROWS = 48  # (token, head) pairs that share one pass over a KV head
STATE_EXTRA = 16  # after a row's weighted values: its peak score, its total weight, padding

DENSE_ROWS = 32  # rows of an unpacked matrix in one unit of work
LARGEST_RECORD = 25  # 32-bit words that one token's group of int8 activations can take
PROBE_FLOATS = 1 << 18  # one unit of the bandwidth probe

# A token of the step. Outside a tree its cell in the cache is its position. In a tree, bit i of TOKEN_HIDDEN hides
# the cell i before its own, which belongs to another branch.
TOKEN_ID, TOKEN_POSITION, TOKEN_CELL, TOKEN_HIDDEN, TOKEN_CACHE = range(TOKEN_FIELDS := 5)
LARGEST_TREE = 63

# Mixtures of experts: a (token, expert) pair, a chosen expert's share of the step, and where an expert's matrix lies.
PAIR_EXPERT, PAIR_ROW = range(PAIR_FIELDS := 2)
SHARE_EXPERT, SHARE_ROW, SHARE_TOKENS = range(SHARE_FIELDS := 3)
EXPERT_WEIGHTS, EXPERT_GROUP_SCALES, EXPERT_ROW_SCALES, EXPERT_SMOOTHING = range(EXPERT_FIELDS := 4)

# A call in a program. CALL_UNITS is the address of a count, so that one record serves steps of every size.
CALL_KERNEL, CALL_UNITS, CALL_ARGUMENTS = range(3)
CALL_FIELDS = 24

# The team's shared state. The counters that threads fight over have a cache line each.
TEAM_CLAIMED, TEAM_FINISHED, TEAM_OPENED = 0, 16, 32
TEAM_CALL, TEAM_CALL_START, TEAM_END, TEAM_RUNNING, TEAM_THREADS, TEAM_YIELD = range(33, 39)
TEAM_FIELDS = 48
