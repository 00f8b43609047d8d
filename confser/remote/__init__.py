"""Object storage, through obstore. It knows nothing of checkpoints, and imports obstore only for a URL."""

from confser.remote.url import FilePath, StorageOptions, Url, as_path, with_options

__all__ = ["FilePath", "StorageOptions", "Url", "as_path", "with_options"]
