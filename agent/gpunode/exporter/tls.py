"""Loads the exporter's TLS certificate, and reloads it when its files change."""

import ssl

from gpunode.config.metrics import TlsConfig
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.root import Root


class Certificates:
    """The TLS context for the files that `metrics.tls` names.

    If changed files cannot be loaded, the last good context stays in use. `context` is None until
    they have loaded once, and the exporter then waits instead of serving plain HTTP.
    """

    def __init__(self, root: Root, config: TlsConfig) -> None:
        self._root = root
        self._config = config
        self._loaded: object = None
        self.context: ssl.SSLContext | None = None

    def refresh(self) -> Problem | None:
        """Reloads the files if they have changed, and returns a problem if that fails."""
        config = self._config
        files = list(filter(None, (config.certificate, config.key, config.client_ca)))
        try:
            stats = (self._root.path(file).stat() for file in files)
            current = [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in stats]
            if current != self._loaded:
                self.context, self._loaded = self._load(), current
        except (OSError, ValueError) as error:
            outcome = (
                "the last good certificate is still used"
                if self.context
                else "no metrics are served"
            )
            seen = f"{outcome}, since {_cause(error)}"
            fix = "Correct the files that metrics.tls names. The agent reloads them by itself."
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
            if "MISMATCH" in str(error.reason):
                raise ValueError(f"{config.key} is not the key of {config.certificate}") from None
            raise ValueError(f"{config.key} or {config.certificate} is not valid PEM") from None
        if config.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(path(config.client_ca))
            except ssl.SSLError:
                raise ValueError(f"{config.client_ca} holds no PEM certificate") from None
        return context


def _cause(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
