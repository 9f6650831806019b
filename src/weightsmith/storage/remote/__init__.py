"""Downloads and stores behind URLs.

downloads.py drives a download, and receipts.py keeps its state on disk. It fetches from an `Origin`: web.py,
hub.py, or origins.py for any other URL of fsspec. store.py is the shared cache at a URL. Both kinds of
transfer open their connections with filesystems.py, and judge their failures with retries.py.
"""
