"""Model servers, which answer pulls from a checkpoint or from a copy of a live cluster."""
