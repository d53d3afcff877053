"""Chooses the proxy for the API server, by the rules of the Go libraries that kubelet uses.

Python's own rules differ: they know no address ranges in NO_PROXY, which clusters rely on.
"""

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

SCHEMES = ("http", "https", "socks5", "socks5h")
ENCODING = "Special characters in its password must be percent-encoded"


def proxy_for(server: str, configured: str | None, environment: Mapping[str, str]) -> str | None:
    """Returns the proxy's URL, or None. `configured` is the kubeconfig's. Raises ValueError."""
    proxy = configured
    if not proxy and not _is_exempt(server, _variable(environment, "NO_PROXY")):
        proxy = _variable(environment, "HTTPS_PROXY")
    if not proxy:
        return None
    url = proxy if "://" in proxy else f"http://{proxy}"
    if not _is_valid(url):
        source = "proxy-url" if configured else "kubelet's HTTPS_PROXY"
        raise ValueError(f"{source} is not an http, https or socks5 URL. {ENCODING}")
    return url


def _is_valid(url: str) -> bool:
    # The parser's own errors are dropped, because they quote parts of the password.
    try:
        parts = urlsplit(url)
        has_stray_password = "@" in parts.path + parts.query + parts.fragment
        is_usable = bool(parts.hostname) and parts.port != 0 and not has_stray_password
        return is_usable and parts.scheme in SCHEMES
    except ValueError:
        return False


def without_password(url: str) -> str:
    return re.sub("//.*@", "//", url)


def _variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name) or environment.get(name.lower(), "")


def _is_exempt(server: str, no_proxy: str) -> bool:
    url = urlsplit(server)
    host, port = url.hostname or "", url.port or 443
    address = _network(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    entries = (entry.strip().lower() for entry in no_proxy.split(","))
    return any(_matches(entry, host, port) for entry in entries if entry)


def _matches(entry: str, host: str, port: int) -> bool:
    """Returns whether one entry of NO_PROXY covers this host and port."""
    if with_port := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):(\d+)", entry):
        if int(with_port[3]) != port:
            return False
        entry = with_port[1] or with_port[2]
    address, network = _network(host), _network(entry)
    if network:
        return address is not None and address.network_address in network
    # "example.org" covers that name and its subdomains, and ".example.org" only the subdomains.
    domain = entry.removeprefix("*.").removeprefix(".")
    return entry in ("*", host) or host.endswith(f".{domain}")


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None
