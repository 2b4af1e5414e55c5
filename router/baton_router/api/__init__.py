"""The client APIs. Each protocol's package converts to and from the one `RequestPipeline`.

An HTTP protocol declares its routes in its `routes.py`, and `app.py` joins them. The modules
outside the packages are shared between the protocols.
"""
