"""Questions about one device's memory: what is live, the curve, the allocator, what if."""
