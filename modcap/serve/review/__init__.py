"""The review page's collection, its database and its routes."""
