"""fsspec's URLs: their parts, the names that are safe to show, and their file systems' errors."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from apr.errors import AprError, UnsupportedError, UsageError, needs_extra

_PROTOCOL = r"[a-zA-Z][\w+]+"
# A chain such as zip://model.apr::s3://bucket/all.zip names a file inside another. Only in HTTP does
# every "?" start a query: an object's name may hold one.
_URL = re.compile(
    rf"(?P<wrappers>(?:{_PROTOCOL}::)*)(?P<protocol>(?P<http>(?i:https?))|{_PROTOCOL})://"
    r"(?P<credentials>(?(http)[^/?#]*|[^/]*)@|[^/:\[]*:(?!\d*(?:[/?]|$)|:).*?@)?"
    rf"(?P<path>.*?)(?P<query>(?(http)[?#]|\?(?=[\w-]+=)).*?)?(?:::(?P<outer>{_PROTOCOL}:(?::|//).*))?",
    re.DOTALL,
)
_FILE_URL_START = re.compile(r"^file://(/(?=[A-Za-z]:/))?")  # On Windows, a slash precedes the drive.
_CONTAINER_BEFORE_AT = ("abfs", "abfss")  # as in abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH


def is_url(name: str) -> bool:
    return "://" in name and bool(_URL.fullmatch(name))


def path_or_url(name: str | os.PathLike[str]) -> str:
    """Return a name as a string. A file:// URL becomes its path, which has more guards than a URL."""
    return _FILE_URL_START.sub("", os.fsdecode(name))


def is_on_hub(name: str) -> bool:
    """Tell whether this names a repository of the Hugging Face Hub. Its buckets are ordinary URLs."""
    return name.startswith("hf://") and not name.startswith("hf://buckets/")


def public_name(name: str) -> str:
    """Return a path as it is, and a URL without its credentials and its query."""
    return str(Url(name)) if is_url(name) and not is_on_hub(name) else name


class Url:
    """A URL with the options of its file system. `str()` leaves out the credentials and the query."""

    def __init__(self, text: str, options: Mapping[str, Any] | None = None) -> None:
        parts = _URL.fullmatch(text)
        assert parts, "the caller checks is_url"
        self.text, self.options = text, dict(options or {})
        self.protocol, self.is_http = parts["protocol"].lower(), bool(parts["http"])
        self._start = f"{parts['wrappers']}{parts['protocol']}://"
        self._credentials, self._path = parts["credentials"] or "", parts["path"]
        self.query, self._outer = parts["query"] or "", parts["outer"]
        self.is_chain = bool(parts["wrappers"] or self._outer)
        if self.protocol in _CONTAINER_BEFORE_AT and ":" not in self._credentials:
            self._credentials, self._path = "", self._credentials + self._path

    def __str__(self) -> str:
        return self._start + self._path + (f"::{public_name(self._outer)}" if self._outer else "")

    @property
    def names_a_folder(self) -> bool:
        return self._path.endswith("/")

    @property
    def file_name(self) -> str:
        """The last part of the path."""
        from urllib.parse import unquote

        name = self._path.rstrip("/").rpartition("/")[2]
        return unquote(name) if self.is_http else name

    @property
    def parent(self) -> Self:
        return self._with_path(self._path[: self._path.rstrip("/").rfind("/") + 1])

    def __truediv__(self, path: str) -> Self:
        from urllib.parse import quote

        separator = "/" if self._path and not self.names_a_folder else ""
        return self._with_path(self._path + separator + (quote(path) if self.is_http else path))

    def _with_path(self, path: str) -> Self:
        query = "" if self.query.startswith("?versionId=") else self.query  # A version is of one object.
        outer = f"::{self._outer}" if self._outer else ""
        return type(self)(f"{self._start}{self._credentials}{path}{query}{outer}", self.options)

    def file_system(self, **options: Any) -> tuple[Any, str]:
        """Return fsspec's file system for the URL, and its path there. `options` override the URL's own."""
        with needs_extra("remote", "a URL"):
            import fsspec

        if "/" in self._credentials:
            raise UsageError(f"{self}: the credentials in the URL hold a '/'; {self._where_credentials_go()}")
        try:
            system, path = fsspec.core.url_to_fs(self.text, **self.options | options)
        except ImportError as error:  # fsspec's message names the package.
            raise UnsupportedError(f"{self}: {error}") from None
        if ":" in self._credentials and self._credentials in path and not self.is_http:
            raise UsageError(f"{self}: the URL holds credentials; {self._where_credentials_go()}")
        return system, path

    def _where_credentials_go(self) -> str:
        if self.is_http:
            return "write it as %2F"
        return f"give them to {self.protocol} in its own settings or variables, or as storage_options"

    @contextmanager
    def errors(self, action: str, name: str | None = None) -> Iterator[None]:
        """Turn any error of the file system into an OSError that names the URL, and holds no secret.

        `action` is such as "fetched", and `name` replaces the URL's own.
        """
        name = name or str(self)
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "not found", name) from None
        except Exception as error:  # Each protocol's client has errors of its own.
            if isinstance(error, AprError | UsageError) or getattr(error, "filename", None) == name:
                raise
            cause = getattr(error, "strerror", None) or str(error)
            cause = re.sub(r"\w+://[^\s'\"]+", lambda found: public_name(found[0]), cause)
            for secret in filter(None, (self._credentials, self.query)):
                cause = cause.replace(secret, "")
            denied = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
            message = f"cannot be {action}: {cause or type(error).__name__}"
            raise OSError(errno.EACCES if denied else errno.EIO, message, name) from None
