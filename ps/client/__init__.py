"""The worker's side: checking, merging, routing and retrying, over any transport."""
