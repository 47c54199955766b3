"""How much memory an index takes. A client reads this without loading the index's kernels."""

ENTRY_BYTES, RECORD_BYTES = 12, 16  # `ps.kernels.index.loops` describes entries and records.
MAX_LOAD = 0.7  # This share of the entries is in use when an index is at its capacity.
GROWTH = 1.5  # A full index multiplies its capacity by this.

# The memory budget charges this for each row. It is what a row takes just after its index grew.
BYTES_PER_ROW = round(RECORD_BYTES + ENTRY_BYTES * GROWTH / MAX_LOAD)
