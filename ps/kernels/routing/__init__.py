"""The loops that find duplicate ids and divide ids and bags among shards."""
