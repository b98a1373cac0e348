"""Every use of a private torch or Lightning API. tests/private pins each one."""
