"""What clients and servers share: specs, messages, retries and the interface of a transport."""
