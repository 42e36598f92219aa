"""HTTP sessions for tools, and the guard that keeps a model's requests off private networks."""

import socket
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

import aiohttp
from yarl import URL

from crewrt.resources import loop_resources
from crewrt.tools.errors import ToolError

Networks = tuple[IPv4Network | IPv6Network, ...]

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Cloud hosts serve metadata here, though some or all versions of Python call these global.
_INTERNAL = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


class PrivateAddressError(OSError):
    """An OSError, so that a host's other addresses are still tried."""


def is_allowed(host: str, networks: Networks = ()) -> bool:
    """Whether this is a public IP address, or one in `networks`."""
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):  # these forms are routed to the IPv4 address inside them
        translated = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in networks):
        return True
    if isinstance(address, IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST
    return address.is_global and not address.is_multicast and not any(address in network for network in _INTERNAL)


def session(guard: Networks | None = None) -> aiohttp.ClientSession:
    """This loop's session. With a `guard`, it reaches only public addresses and those networks.

    Each guard has its own pool, or a guarded request could reuse a connection that was never checked.
    """
    return loop_resources().get((session, guard), partial(_new_session, guard), aiohttp.ClientSession.close)


def _new_session(guard: Networks | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=None if guard is None else partial(_guarded_socket, guard)),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "crewrt"},
        timeout=aiohttp.ClientTimeout(),  # each tool has its own deadline
    )


def _guarded_socket(networks: Networks, target: aiohttp.AddrInfoType) -> socket.socket:
    """Sees the very address that is about to be dialled, so a second DNS answer can't differ from the checked one."""
    family, kind, protocol, _, address = target
    if not is_allowed(str(address[0]), networks):
        raise PrivateAddressError("not a public address")
    return socket.socket(family, kind, protocol)


def web_url(text: str, base: URL | None = None) -> URL:
    with suppress(ValueError):
        url = base.join(URL(text)) if base else URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ToolError("Only full http:// and https:// addresses can be used.")


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> tuple[bytes, bool]:
    """The start of the body, after decompression, and whether there was more."""
    data = bytearray()
    while len(data) <= limit and (chunk := await response.content.read(2**16)):
        data += chunk
    return bytes(data[:limit]), len(data) > limit
