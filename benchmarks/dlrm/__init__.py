"""A whole DLRM over the features of workload M, in Shardwell and in TorchRec."""
