"""The node: the hub that every call, result and reference count passes through.

One thread runs it. That thread runs no user code, unpickles nothing and never blocks. The modules that decide
(`objects`, `tasks`, `actors`, `scheduler`, `groups`, `resources`, `allocator`) touch no socket, thread or clock:
their methods are the events, and what they leave in clients' outboxes are the actions.
"""
