"""The index from an id to its row's slot, and the counts of ids that have no row yet."""
