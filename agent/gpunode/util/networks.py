"""IP networks: reading them from text, and telling public addresses from internal ones."""

import ipaddress
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# Python's `is_private` cannot replace this list. It lacks the shared range, and it includes Teredo,
# 6to4 and other ranges through which clients on the internet can connect.
INTERNAL = tuple(
    ipaddress.ip_network(text)
    for kind in (
        ("127.0.0.0/8", "::1/128"),  # Loopback
        ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),  # Private
        ("169.254.0.0/16", "fe80::/10"),  # Link-local
        ("100.64.0.0/10",),  # Shared
    )
    for text in kind
)
IPV4_MAPPED = IPv6Network("::ffff:0:0/96")


class NetworkSet:
    """A set of networks that finds an address quickly, even among thousands of networks."""

    def __init__(self, networks: Iterable[Network]) -> None:
        self._starts: dict[tuple[int, int], set[int]] = {}
        for network in networks:
            key = network.version, int(network.netmask)
            self._starts.setdefault(key, set()).add(int(network.network_address))

    def __contains__(self, address: Address) -> bool:
        return any(
            version == address.version and int(address) & mask in starts
            for (version, mask), starts in self._starts.items()
        )


def parse_address(text: str) -> Address:
    """Returns the address without its zone. An IPv4-mapped IPv6 address is returned as IPv4."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def parse_network(text: str) -> Network:
    """Returns the network for an address or a CIDR range, or raises ValueError with the cause."""
    try:
        interface = ipaddress.ip_interface(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address or a CIDR range") from None
    address, network = interface.ip, interface.network
    if address != network.network_address:
        raise ValueError(f"{text!r} is ambiguous; write {address} alone, or the range {network}")
    if address.is_unspecified and "/" not in text:
        raise ValueError(
            f"{text!r} is not a client's address; to allow all clients, write {address}/0"
        )
    if isinstance(network, IPv6Network) and network.subnet_of(IPV4_MAPPED):
        return IPv4Network((int(address) & 0xFFFFFFFF, network.prefixlen - IPV4_MAPPED.prefixlen))
    return network


def public_networks(texts: Iterable[str]) -> tuple[Network, ...]:
    """Returns those of a cluster's addresses and ranges that are not internal, merged and sorted.

    The API server does not validate all of them, so text that is neither is left out.
    """
    ipv4: list[IPv4Network] = []
    ipv6: list[IPv6Network] = []
    for text in texts:
        try:
            network = ipaddress.ip_network(text, strict=False)
        except ValueError:
            continue
        if any(network.network_address in net and network[-1] in net for net in INTERNAL):
            continue
        if isinstance(network, IPv4Network):
            ipv4.append(network)
        else:
            ipv6.append(network)
    return (*ipaddress.collapse_addresses(ipv4), *ipaddress.collapse_addresses(ipv6))


def read_networks(path: Path) -> tuple[str, ...]:
    """Returns the networks in a file that has one on each line, or none if there is no file."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return ()
    texts = (line.partition("#")[0].strip() for line in lines)
    return tuple(str(parse_network(text)) for text in texts if text)
