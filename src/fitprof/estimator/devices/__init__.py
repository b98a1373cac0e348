"""What a device does differently, modelled without touching one."""
