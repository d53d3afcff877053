"""The exporter's certificate, as its files are now."""

import ssl

from gpunode.config.metrics import TlsConfig
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.root import Root


class Certificates:
    """While renewed files do not load, the last good ones serve. Plain HTTP never does."""

    def __init__(self, root: Root, config: TlsConfig) -> None:
        self._root = root
        self._config = config
        self._loaded: object = None
        self.context: ssl.SSLContext | None = None

    def refresh(self) -> Problem | None:
        config = self._config
        files = list(filter(None, (config.certificate, config.key, config.client_ca)))
        try:
            stats = (self._root.path(each).stat() for each in files)
            current = [(each.st_ino, each.st_ctime_ns, each.st_size) for each in stats]
            if current != self._loaded:
                self.context, self._loaded = self._load(), current
        except (OSError, ValueError) as error:
            outcome = (
                "the last good certificate serves" if self.context else "no metrics are served"
            )
            seen = f"{outcome}, since {_cause(error)}"
            fix = "Correct the files that metrics.tls names. They are tried again by themselves."
            return Problem(problem_ids.METRICS_TLS, Severity.WARNING, seen, fix)
        return None

    def _load(self) -> ssl.SSLContext:
        config, path = self._config, self._root.path
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

        def refuse_passphrase() -> str:
            raise ValueError(f"{config.key} needs a passphrase")

        try:
            context.load_cert_chain(path(config.certificate), path(config.key), refuse_passphrase)
        except ssl.SSLError as error:
            is_mismatch = "MISMATCH" in str(error.reason)
            what = "is not the key of" if is_mismatch else "cannot be read as PEM, or else"
            raise ValueError(f"{config.key} {what} {config.certificate}") from None
        if config.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(path(config.client_ca))
            except ssl.SSLError:
                raise ValueError(f"{config.client_ca} holds no PEM certificate") from None
        return context


def _cause(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
