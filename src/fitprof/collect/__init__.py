"""The collectors: each measures one thing, through the protocol in `protocol.py`."""
