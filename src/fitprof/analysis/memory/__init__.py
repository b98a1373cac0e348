"""Who holds a device's memory, from a snapshot of torch's allocator."""
