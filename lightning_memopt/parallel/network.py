"""Finds the network interface over which gloo can reach the other ranks.

By itself gloo listens on what the host's name resolves to, which on many clusters is a loopback address.
"""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9


def gloo_interface(gather: Callable[[Any], list[Any]]) -> str:
    """Returns a value for `VARIABLE`, which is empty if nothing is known. Every rank must call it."""
    own = _address_towards(os.environ.get("MASTER_ADDR"))
    outward = [each for each in gather(own) if each and not ipaddress.ip_address(each).is_loopback]
    if outward and own not in outward:  # the first node, which knows its own name as loopback
        own = _address_towards(outward[0])
    interfaces = psutil.net_if_addrs()
    chosen = os.environ.get(VARIABLE, "")
    if all(name in interfaces for name in chosen.split(",")):  # gloo would refuse NCCL's prefixes and exclusions
        return chosen
    return next((name for name, addresses in interfaces.items() if any(each.address == own for each in addresses)), "")


def _address_towards(host: str | None) -> str | None:
    """Asks the routing table. To connect a datagram socket sends nothing."""
    with suppress(OSError):
        for family, kind, *_, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM) if host else ():
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
    return None
